//! The reader, on each kind of damage and at its limits.

use std::io::{self, BufRead, BufReader, Read};

use gpuwatch_trace::{Damage, Item, MAX_DEPTH, MAX_LINE_BYTES, Reader};

/// A line's number, and its record's time or its damage.
type Outcome = (u64, Result<u64, Damage>);

fn outcomes(reader: &mut Reader<impl BufRead>) -> Vec<Outcome> {
    let outcome = |item: Item| (item.line, item.content.map(|record| record.time()));
    reader.map(|item| outcome(item.unwrap())).collect()
}

fn read(text: impl AsRef<[u8]>) -> Vec<Outcome> {
    outcomes(&mut Reader::new(BufReader::new(text.as_ref())))
}

fn beat(t: u64) -> String {
    format!(r#"{{"ev":"heartbeat","t":{t}}}"#)
}

fn beat_with(later: &str) -> String {
    format!(r#"{{"ev":"heartbeat","t":1,"later":{later}}}"#)
}

fn first_line(format: u64) -> String {
    let fields = r#""version":"","commit":"","id":"","unix_us":0,"boot_us":0,"pid":1"#;
    format!(r#"{{"ev":"process","format":{format},{fields}}}"#)
}

#[test]
fn spelling_and_what_is_unknown_are_passed_over_and_lines_keep_their_numbers() {
    let lines = [
        "\u{feff}",
        &beat(1),
        "\r\n\n \t\n{\"ev\":\"later\"}\n",
        r#"{ "x": [], "t": 2, "ev": "heartbeat" }"#,
    ];
    assert_eq!(read(lines.concat()), [(1, Ok(1)), (5, Ok(2))]);
}

#[test]
fn a_line_cut_at_any_byte_is_cut_off() {
    let line = r#"{"ev":"failure","t":12,"call":"é\u00e9\"","result":-1,"site":null}"#.as_bytes();
    assert_eq!(read(line), [(1, Ok(12))]);
    for end in 1..line.len() {
        assert_eq!(read(&line[..end]), [(1, Err(Damage::CutOff))], "at {end}");
    }
}

#[test]
fn a_record_after_a_cut_one_on_the_same_line_is_kept() {
    let line = beat(1);
    for end in 1..line.len() {
        let found = read([&line[..end], &beat(2)].concat());
        assert_eq!(found, [(1, Err(Damage::CutOff)), (1, Ok(2))], "at {end}");
    }
}

#[test]
fn records_on_both_sides_of_a_hole_of_any_size_are_kept() {
    for size in [1, 10_000, MAX_LINE_BYTES + 1] {
        let found = read([beat(1), "\0".repeat(size), beat(2)].concat());
        assert_eq!(found, [(1, Ok(1)), (1, Err(Damage::Zeros)), (1, Ok(2))]);
    }
}

#[test]
fn bad_utf_8_is_named_and_its_record_kept() {
    let line = b"{\"ev\":\"frame\",\"t\":1,\"id\":0,\"file\":\"\xff.py\"}";
    assert_eq!(read(line), [(1, Err(Damage::NotUtf8)), (1, Ok(1))]);
}

#[test]
fn what_is_not_a_record_says_why_in_few_words() {
    let long = format!(r#"{{"ev":"heartbeat","t":"{}"}}"#, "é".repeat(9999));
    for (line, reason) in [
        ("[1]", "not a JSON object"),
        ("{}", "missing field `ev`"),
        (r#"{"ev":"later",]"#, "key must be a string"),
        (r#"{"ev":"heartbeat","t":1,"t":2}"#, "duplicate field `t`"),
        (
            r#"{"ev":"heartbeat","t":18446744073709551616}"#,
            "expected u64",
        ),
        (r#"{"ev":"frame","t":1,"id":4294967296}"#, "expected u32"),
        (&long, "invalid type: string"),
    ] {
        let found = read(line);
        let [(1, Err(Damage::Malformed(said)))] = found.as_slice() else {
            panic!("{found:?}");
        };
        assert!(said.contains(reason) && said.len() < 300, "{said}");
    }
}

#[test]
fn a_newer_trace_is_named_once_and_the_next_is_read() {
    let changed = r#"{"ev":"heartbeat","t":"new"}"#.to_owned();
    let lines = [first_line(2), beat(1), changed, first_line(1), beat(2)];
    let expected = [(1, Err(Damage::NewerFormat(2))), (4, Ok(0)), (5, Ok(2))];
    assert_eq!(read(lines.join("\n")), expected);
}

#[test]
fn the_limit_on_length_is_exact() {
    let padded = |length: usize| beat(1) + &" ".repeat(length - beat(1).len());
    let lines = [padded(MAX_LINE_BYTES), padded(MAX_LINE_BYTES + 1), beat(3)];
    let expected = [(1, Ok(1)), (2, Err(Damage::TooLong)), (3, Ok(3))];
    assert_eq!(read(lines.join("\n")), expected);
}

#[test]
fn an_endless_line_is_refused_as_soon_as_it_passes_the_limit() {
    let first = Reader::new(BufReader::new(io::repeat(b'['))).next();
    assert_eq!(first.unwrap().unwrap().content, Err(Damage::TooLong));
}

#[test]
fn the_limit_on_nesting_is_exact_and_counts_neither_text_nor_siblings() {
    let nested = |depth: usize| "[".repeat(depth) + &"]".repeat(depth);
    assert_eq!(read(beat_with(&nested(MAX_DEPTH - 1))), [(1, Ok(1))]);
    assert_eq!(
        read(beat_with(&nested(MAX_DEPTH))),
        [(1, Err(Damage::TooDeep))]
    );
    assert_eq!(
        read(beat_with(&format!(r#""\"{}""#, "[".repeat(999)))),
        [(1, Ok(1))]
    );
    assert_eq!(
        read(beat_with(&format!("[{}0]", "{},".repeat(999)))),
        [(1, Ok(1))]
    );
    let after_backslash = format!(r#"["\\",{}]"#, nested(MAX_DEPTH));
    assert_eq!(
        read(beat_with(&after_backslash)),
        [(1, Err(Damage::TooDeep))]
    );
}

#[test]
fn an_interrupted_read_is_tried_again_and_a_failed_one_is_passed_on() {
    struct Failing(Vec<io::ErrorKind>);
    impl Read for Failing {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(self.0.remove(0).into())
        }
    }
    let failing = Failing(vec![io::ErrorKind::Interrupted, io::ErrorKind::TimedOut]);
    let error = Reader::new(BufReader::new(failing)).next().unwrap();
    assert_eq!(error.unwrap_err().kind(), io::ErrorKind::TimedOut);
}
