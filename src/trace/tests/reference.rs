//! The trace's JSON Schema and the manual's tables of fields are made from the record types.
//! After changing those, run this test with `UPDATE_DOCS=1`.

mod manual;

use gpuwatch_trace::Record;
use manual::{check, check_tables, referent, section};
use serde_json::Value;

fn schema() -> Value {
    schemars::schema_for!(Record).to_value()
}

/// The schema lists fields by name, but their comments read in the order of the source.
fn place_in_source(structure: &str, field: &str) -> Option<usize> {
    let sources = [
        include_str!("../src/device.rs"),
        include_str!("../src/host.rs"),
        include_str!("../src/memory.rs"),
        include_str!("../src/process.rs"),
        include_str!("../src/stack.rs"),
        include_str!("../src/steps.rs"),
        include_str!("../src/census.rs"),
    ];
    let start = format!("pub struct {structure} {{");
    let (_, body) = sources
        .iter()
        .find_map(|source| source.split_once(&start))?;
    body.find(&format!("pub {field}:"))
}

fn tables(schema: &Value) -> String {
    let definitions = schema["$defs"].as_object().unwrap();
    let mut events: Vec<(&str, Vec<String>)> = Vec::new();
    for line in schema["oneOf"].as_array().unwrap() {
        let tag = format!("`{}`", line["properties"]["ev"]["const"].as_str().unwrap());
        let body = referent(line).unwrap();
        match events.iter_mut().find(|(known, _)| *known == body) {
            Some((_, tags)) => tags.push(tag),
            None => events.push((body, vec![tag])),
        }
    }
    let mut page = "\n## Events\n".to_owned();
    for (body, tags) in &events {
        let place = |field: &str| place_in_source(body, field);
        section(&mut page, &tags.join(", "), &definitions[*body], place);
    }
    page += "\n## Parts of events\n";
    for (name, definition) in definitions {
        if !events.iter().any(|(body, _)| body == name) {
            section(&mut page, name, definition, |it| place_in_source(name, it));
        }
    }
    page
}

#[test]
fn the_schema_is_current() {
    check("schemas/trace.schema.json", |_| format!("{:#}\n", schema()));
}

#[test]
fn the_manual_lists_every_field() {
    check_tables("trace-format.md", &tables(&schema()));
}
