//! Reads the frequent lines, if they are spelled exactly as the writer spells them.
//!
//! Any other spelling, and all damage, gives `None` and is left to serde, which decides what is
//! valid. This is only a short cut: it needs no search for field names and no unescaping.

use crate::*;

/// What is left of a line.
struct Rest<'a>(&'a [u8]);

impl Rest<'_> {
    #[inline(always)]
    fn skip(&mut self, text: &str) -> Option<()> {
        self.0 = self.0.strip_prefix(text.as_bytes())?;
        Some(())
    }

    /// A string that has no escapes.
    fn text(&mut self) -> Option<&[u8]> {
        self.skip("\"")?;
        let (text, rest) = self.0.split_at(memchr::memchr2(b'"', b'\\', self.0)?);
        self.0 = rest;
        self.skip("\"").map(|()| text)
    }
}

trait Value: Sized {
    fn read(rest: &mut Rest) -> Option<Self>;
}

impl Value for u64 {
    #[inline(always)]
    fn read(rest: &mut Rest) -> Option<Self> {
        let (mut value, mut length) = (0u64, 0);
        while let Some(digit @ b'0'..=b'9') = rest.0.get(length) {
            value = value.wrapping_mul(10).wrapping_add((digit - b'0').into());
            length += 1;
        }
        // Nineteen digits cannot overflow, and JSON has no leading zeros.
        let valid = length == 1 || (2..=19).contains(&length) && rest.0[0] != b'0';
        rest.0 = &rest.0[length..];
        valid.then_some(value)
    }
}

impl Value for u32 {
    #[inline(always)]
    fn read(rest: &mut Rest) -> Option<Self> {
        u64::read(rest)?.try_into().ok()
    }
}

impl Value for bool {
    fn read(rest: &mut Rest) -> Option<Self> {
        (rest.skip("true").map(|()| true)).or_else(|| rest.skip("false").map(|()| false))
    }
}

impl Value for String {
    fn read(rest: &mut Rest) -> Option<Self> {
        let text = rest.text()?;
        let control = text.iter().fold(false, |any, &byte| any | (byte < b' '));
        Some(std::str::from_utf8(text).ok().filter(|_| !control)?.into())
    }
}

impl Value for Kind {
    #[inline(always)]
    fn read(rest: &mut Rest) -> Option<Self> {
        if rest.skip("\"tensor\"").is_some() {
            return Some(Self::Tensor);
        }
        Some(match rest.text()? {
            b"plain" => Self::Plain,
            b"pool" => Self::Pool,
            b"virtual" => Self::Virtual,
            b"pinned" => Self::Pinned,
            _ => return None,
        })
    }
}

impl<T: Value> Value for Option<T> {
    #[inline(always)]
    fn read(rest: &mut Rest) -> Option<Self> {
        match rest.skip("null") {
            Some(()) => Some(None),
            None => T::read(rest).map(Some),
        }
    }
}

impl<T: Value> Value for Vec<T> {
    fn read(rest: &mut Rest) -> Option<Self> {
        if rest.skip("[]").is_some() {
            return Some(Vec::new());
        }
        rest.skip("[")?;
        let mut items = Vec::with_capacity((256 / size_of::<T>()).max(1));
        loop {
            items.push(T::read(rest)?);
            if rest.skip(",").is_none() {
                return rest.skip("]").map(|()| items);
            }
        }
    }
}

/// An object, from its first field on.
trait Fields: Sized {
    fn fields(rest: &mut Rest) -> Option<Self>;
}

/// Lists each object's fields in the writer's order. One in brackets may be left out.
macro_rules! objects {
    ($($name:ident { $first:ident, $($required:ident,)* $([$optional:ident], $($later:ident,)*)* })*) => {$(
        impl Fields for $name {
            #[inline(always)]
            fn fields(rest: &mut Rest) -> Option<Self> {
                let object = Self {
                    $first: objects!(@after rest, "\"", $first),
                    $($required: objects!(@after rest, ",\"", $required),)*
                    $(
                        $optional: match rest.skip(concat!(",\"", stringify!($optional), "\":")) {
                            Some(()) => Value::read(rest)?,
                            None => Default::default(),
                        },
                        $($later: objects!(@after rest, ",\"", $later),)*
                    )*
                };
                rest.skip("}").map(|()| object)
            }
        }

        impl Value for $name {
            #[inline(always)]
            fn read(rest: &mut Rest) -> Option<Self> {
                rest.skip("{")?;
                Self::fields(rest)
            }
        }
    )*};
    (@after $rest:ident, $start:literal, $field:ident) => {{
        $rest.skip(concat!($start, stringify!($field), "\":"))?;
        Value::read($rest)?
    }};
}

objects! {
    Block { t, gpu, kind, bytes, site, live, site_live, [allocations], [frees], [launches], }
    Sample { t, gpus, [pinned], [pinned_peak], [sites], [complete], [last_site], [steps], }
    Steps { finished, [errors], [before_errors], [repeats], [recovered], [recovering], [threads], }
    GpuTotals {
        gpu, live, peak, high, allocations, frees,
        [launches], [managed], [pool], [pool_high], [imported], [imports], [tensors],
    }
    TensorTotals { allocated, reserved, peak, high, low, allocations, }
    SiteTotals {
        gpu, kind, site, live, [blocks], allocations, peak,
        [low], [backward_frees], [steps], [kept],
    }
    Peak { t, at, gpu, tensors, bytes, sites, }
    SiteBytes { kind, site, bytes, }
    Frame { t, id, [function], [file], [line], [installed], [library], [offset], }
    Site { t, id, [python], [native], [thread], [main], [grad], [truncated], [autograd], [capturing], }
}

pub(crate) fn parse(line: &[u8]) -> Option<Record> {
    let rest = &mut Rest(line);
    rest.skip("{\"ev\":")?;
    let parse: fn(&mut Rest) -> Option<Record> = match rest.text()? {
        b"sample" => |rest| Fields::fields(rest).map(Record::Sample),
        b"alloc" => |rest| Fields::fields(rest).map(Record::Alloc),
        b"free" => |rest| Fields::fields(rest).map(Record::Free),
        b"frame" => |rest| Fields::fields(rest).map(Record::Frame),
        b"site" => |rest| Fields::fields(rest).map(Record::Site),
        b"peak" => |rest| Fields::fields(rest).map(Record::Peak),
        _ => return None,
    };
    rest.skip(",")?;
    parse(rest).filter(|_| rest.0.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each kind of line with every field, and with as few as it can have.
    const LINES: &[&str] = &[
        r#"{"ev":"alloc","t":1,"gpu":2,"kind":"pool","bytes":3,"site":4,"live":5,"site_live":6,"allocations":7,"frees":8}"#,
        r#"{"ev":"free","t":0,"gpu":null,"kind":"pinned","bytes":9999999999999999999,"site":null,"live":0,"site_live":0}"#,
        r#"{"ev":"sample","t":10,"gpus":[]}"#,
        r#"{"ev":"sample","t":1,"gpus":[{"gpu":2,"live":3,"peak":4,"high":5,"allocations":6,"frees":7,"launches":8,"managed":9,"pool":10,"pool_high":11,"imported":12,"imports":13,"tensors":{"allocated":14,"reserved":15,"peak":16,"high":17,"low":18,"allocations":19}}],"pinned":20,"pinned_peak":21,"sites":[{"gpu":22,"kind":"tensor","site":23,"live":24,"blocks":25,"allocations":26,"peak":27,"low":28,"backward_frees":29},{"gpu":0,"kind":"virtual","site":null,"live":0,"allocations":0,"peak":0}],"complete":true,"last_site":4294967295}"#,
        r#"{"ev":"peak","t":1,"at":2,"gpu":3,"tensors":false,"bytes":4,"sites":[{"kind":"plain","site":5,"bytes":6}]}"#,
        r#"{"ev":"frame","t":1,"id":2,"function":"größe","file":"a.py","line":3,"library":"b.so","offset":4}"#,
        r#"{"ev":"site","t":1,"id":2,"python":[3,4],"native":[5],"thread":"main","main":true,"grad":false,"truncated":true}"#,
    ];

    fn by_serde(line: &[u8]) -> Option<Record> {
        let line = std::str::from_utf8(line).ok()?;
        Record::parse(line.split('"').nth(3)?, line).ok()?
    }

    #[test]
    fn takes_the_writers_own_spelling() {
        for line in LINES {
            let (record, mut written) = (by_serde(line.as_bytes()).unwrap(), Vec::new());
            encode(&record, &mut written);
            assert_eq!(parse(written.trim_ascii_end()), Some(record), "{line}");
        }
    }

    #[test]
    fn never_disagrees_with_serde_when_a_byte_is_lost_added_or_changed() {
        let mut taken = 0;
        for line in LINES.iter().map(|line| line.as_bytes()) {
            for place in 0..=line.len() {
                let (head, tail) = line.split_at(place);
                let after = tail.get(1..).unwrap_or_default();
                let mut variants = vec![head.to_vec(), [head, after].concat()];
                for byte in b"09-.e ,\"\\]}\0\xff".chunks(1) {
                    variants.extend([[head, byte, tail].concat(), [head, byte, after].concat()]);
                }
                for variant in variants {
                    if let Some(record) = parse(&variant) {
                        let shown = variant.escape_ascii();
                        assert_eq!(Some(record), by_serde(&variant), "{shown}");
                        taken += 1;
                    }
                }
            }
        }
        assert!(taken > 500, "only {taken} changed lines were still valid");
    }
}
