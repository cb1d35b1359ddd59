//! Figures and lists as the report says them.

pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const GIB: u64 = 1 << 30;
pub(crate) const SECOND: u64 = 1_000_000;

/// Serialises a value as the text that it displays.
pub(crate) fn as_text<S: serde::Serializer>(
    value: &impl std::fmt::Display,
    to: S,
) -> Result<S::Ok, S::Error> {
    to.collect_str(value)
}

/// `one` if there is one thing, else `many`.
pub(crate) fn agree<'w>(things: usize, one: &'w str, many: &'w str) -> &'w str {
    if things == 1 { one } else { many }
}

/// The distinct values, in order.
pub fn distinct<T: Ord>(values: impl IntoIterator<Item = T>) -> Vec<T> {
    Vec::from_iter(std::collections::BTreeSet::from_iter(values))
}

/// A size, such as "126 MiB" or "3.4 GiB".
pub fn bytes(count: u64) -> String {
    if count < 1024 {
        return format!("{count} B");
    }
    let mut value = count as f64 / 1024.0;
    for unit in ["KiB", "MiB"] {
        if value < 9.95 && value.fract() != 0.0 {
            return format!("{value:.1} {unit}");
        }
        if value < 1023.5 {
            return format!("{value:.0} {unit}");
        }
        value /= 1024.0;
    }
    for unit in ["GiB", "TiB", "PiB"] {
        if value < 1023.95 {
            return format!("{value:.1} {unit}");
        }
        value /= 1024.0;
    }
    format!("{value:.1} EiB")
}

/// A length of time, such as "4.2 s" or "3 h 5 min".
pub fn duration(micros: u64) -> String {
    let seconds = micros / SECOND;
    let pair = |large: u64, large_unit: &str, small: u64, small_unit: &str| match small {
        0 => format!("{large} {large_unit}"),
        _ => format!("{large} {large_unit} {small} {small_unit}"),
    };
    match seconds {
        0 if micros < 100_000 => format!("{} ms", micros.div_ceil(1000)),
        0..10 => format!("{:.1} s", micros as f64 / 1e6),
        10..120 => format!("{seconds} s"),
        120..3600 => format!("{} min", seconds / 60),
        3600..172_800 => pair(seconds / 3600, "h", seconds % 3600 / 60, "min"),
        _ => pair(seconds / 86_400, "days", seconds % 86_400 / 3600, "h"),
    }
}

/// A count with its noun, such as "1 rank" or "4,096 ranks".
pub fn count(number: usize, noun: &str) -> String {
    let ending = match number {
        1 => "",
        _ if noun.ends_with('s') => "es",
        _ => "s",
    };
    format!("{} {noun}{ending}", grouped(number as u64))
}

/// A number with its thousands marked.
pub fn grouped(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// So many ranges are spelled out, and the rest counted.
pub(crate) const MOST_RANGES: usize = 6;

/// Sorted numbers, in runs of consecutive ones.
pub(crate) fn spans(numbers: &[u32]) -> Vec<&[u32]> {
    numbers.chunk_by(|a, b| b - a == 1).collect()
}

/// Numbers as ranges, such as "0, 2-5".
pub fn ranges(numbers: impl IntoIterator<Item = u32>) -> String {
    let numbers = distinct(numbers);
    let spans = spans(&numbers);
    let shown = spans.iter().take(MOST_RANGES).map(|span| match span {
        [first, .., last] => format!("{first}-{last}"),
        _ => span[0].to_string(),
    });
    let shown = shown.collect::<Vec<_>>().join(", ");
    match spans.iter().skip(MOST_RANGES).map(|span| span.len()).sum() {
        0 => shown,
        rest => format!("{shown} and {} more", grouped(rest as u64)),
    }
}

/// Numbered things, such as "rank 1" or "ranks 1-3".
pub fn numbered(noun: &str, numbers: impl IntoIterator<Item = u32>) -> String {
    let numbers = distinct(numbers);
    let ending = if numbers.len() > 1 { "s" } else { "" };
    format!("{noun}{ending} {}", ranges(numbers))
}

/// A list in a sentence, such as "a, b and c". Past `most`, the rest are counted.
pub fn some_of(items: &[impl AsRef<str>], most: usize) -> String {
    let mut shown: Vec<&str> = items.iter().take(most).map(AsRef::as_ref).collect();
    let rest = format!("{} more", grouped((items.len() - shown.len()) as u64));
    if items.len() > shown.len() {
        shown.push(&rest);
    }
    match shown.split_last() {
        Some((last, [])) => (*last).to_owned(),
        Some((last, others)) => format!("{} and {last}", others.join(", ")),
        None => String::new(),
    }
}

/// A command line in `most` characters, with its program and script named without directories.
pub fn command(arguments: &[String], most: usize) -> String {
    let short = arguments.iter().enumerate().map(|(place, argument)| {
        let program = place == 0 || place == 1 && argument.contains("/bin/");
        if program && argument.starts_with('/') || argument.ends_with(".py") {
            file_name(argument)
        } else {
            argument
        }
    });
    let line = short.collect::<Vec<_>>().join(" ");
    shorten(&line.split_whitespace().collect::<Vec<_>>().join(" "), most)
}

/// A word as a shell takes it.
pub(crate) fn quoted(word: &str) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "/._-=:,+@%".contains(c);
    match !word.is_empty() && word.chars().all(is_plain) {
        true => word.to_owned(),
        false => format!("'{}'", word.replace('\'', "'\\''")),
    }
}

/// A factor, such as "10" or "2.5".
pub(crate) fn times(factor: f64) -> String {
    match factor >= 9.5 || (factor - factor.round()).abs() < 0.05 {
        true => format!("{factor:.0}"),
        false => format!("{factor:.1}"),
    }
}

/// `text` in at most `most` characters.
pub fn shorten(text: &str, most: usize) -> String {
    if text.chars().count() <= most {
        return text.to_owned();
    }
    let kept = text.chars().take(most.saturating_sub(1));
    kept.chain(['…']).collect()
}

/// The last part of a path.
pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// A signal's name, such as "SIGKILL".
pub fn signal(number: i32) -> String {
    let name = match number {
        1 => "HUP",
        2 => "INT",
        3 => "QUIT",
        4 => "ILL",
        6 => "ABRT",
        7 => "BUS",
        8 => "FPE",
        9 => "KILL",
        11 => "SEGV",
        13 => "PIPE",
        15 => "TERM",
        _ => return format!("signal {number}"),
    };
    format!("SIG{name}")
}

/// A moment of the wall clock, such as "2025-03-01 14:05:09 UTC".
pub fn date(unix_us: u64) -> String {
    let moment = jiff::Timestamp::from_microsecond(unix_us as i64).unwrap_or(jiff::Timestamp::MAX);
    moment.strftime("%F %T UTC").to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_never_round_up_to_1024_of_a_unit() {
        assert_eq!(bytes(126 * MIB), "126 MiB");
        assert_eq!(bytes(GIB - 1), "1.0 GiB");
        assert_eq!(bytes(3 * MIB / 2), "1.5 MiB");
        assert_eq!(bytes(u64::MAX), "16.0 EiB");
    }

    #[test]
    fn long_lists_are_counted() {
        assert_eq!(numbered("rank", [3, 1, 2, 7]), "ranks 1-3, 7");
        assert_eq!(numbered("rank", [5, 5]), "rank 5");
        assert_eq!(
            ranges((0..4096).step_by(2)),
            "0, 2, 4, 6, 8, 10 and 2,042 more"
        );
        assert_eq!(some_of(&["a", "b", "c"], 2), "a, b and 1 more");
    }
}
