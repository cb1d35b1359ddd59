//! The trace reader.

use std::io::BufReader;

use gpuwatch_trace::{Damage, Item, Moment, Reader, Record, encode};

use crate::heap::in_little_memory;

fn read(bytes: &[u8], buffer: usize) -> Vec<Item> {
    let reader = Reader::new(BufReader::with_capacity(buffer, bytes));
    reader.map(|item| item.expect("memory reads")).collect()
}

pub fn check(bytes: &[u8]) {
    let items = in_little_memory(|| read(bytes, 1 << 16));
    let lines = bytes.split(|&byte| byte == b'\n').count() as u64;
    assert!(items.is_sorted_by_key(|item| item.line));
    assert!(items.iter().all(|item| (1..=lines).contains(&item.line)));

    // Where the buffers end makes no difference to the records, or to which lines are damaged.
    let outline = |items: &[Item]| -> Vec<_> {
        let record = |item: &Item| (item.line, item.content.clone().ok());
        items.iter().map(record).collect()
    };
    assert_eq!(outline(&read(bytes, 1 + bytes.len() % 61)), outline(&items));

    for item in &items {
        match &item.content {
            Ok(record) => {
                let mut line = Vec::new();
                encode(record, &mut line);
                assert_eq!(outline(&read(&line, 1 << 12)), [(1, Some(record.clone()))]);
            }
            Err(damage) => assert!(damage.to_string().chars().count() < 200),
        }
    }

    // No damage reaches past its own line.
    let newer = |item: &Item| matches!(item.content, Err(Damage::NewerFormat(_)));
    if !items.iter().any(newer) {
        let longer = [bytes, b"\n{\"ev\":\"heartbeat\",\"t\":7}\n"].concat();
        let last = read(&longer, 1 << 16).pop().map(|item| item.content);
        assert_eq!(last, Some(Ok(Record::Heartbeat(Moment { t: 7 }))));
    }
}
