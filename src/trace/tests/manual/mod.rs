//! Makes the manual's tables from a JSON Schema. With `UPDATE_DOCS=1`, a check rewrites its file.

use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

use serde_json::Value;

pub fn check(name: &str, expected: impl FnOnce(&str) -> String) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../docs")
        .join(name);
    let current = fs::read_to_string(&path).unwrap_or_default();
    let expected = expected(&current);
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(path, expected).unwrap();
    } else {
        assert!(
            current == expected,
            "docs/{name} is stale: run this test with UPDATE_DOCS=1"
        );
    }
}

pub fn referent(schema: &Value) -> Option<&str> {
    schema["$ref"].as_str()?.rsplit('/').next()
}

fn description(schema: &Value) -> String {
    let text = schema["description"]
        .as_str()
        .expect("every record and field has a doc comment");
    text.replace("\n\n", " ").replace('\n', " ")
}

fn type_name(schema: &Value) -> String {
    let either = |names: Vec<String>| names.join(" or ");
    let plain = |name: &Value| match name.as_str().unwrap() {
        "array" => format!("list of {}", type_name(&schema["items"])),
        name => name.to_owned(),
    };
    match (referent(schema), &schema["anyOf"], &schema["type"]) {
        (Some(name), ..) => format!("[{name}](#{})", name.to_lowercase()),
        (_, Value::Array(options), _) => either(options.iter().map(type_name).collect()),
        (_, _, Value::Array(names)) => either(names.iter().map(plain).collect()),
        (_, _, name) => plain(name),
    }
}

/// `place` gives the order of a structure's fields.
pub fn section(
    page: &mut String,
    title: &str,
    definition: &Value,
    place: impl Fn(&str) -> Option<usize>,
) {
    writeln!(page, "\n### {title}\n\n{}\n", description(definition)).unwrap();
    if let Some(words) = definition["enum"].as_array() {
        let each = words.iter().map(|it| format!("`{}`", it.as_str().unwrap()));
        return writeln!(page, "{}", Vec::from_iter(each).join(", ")).unwrap();
    }
    if let Some(names) = definition["oneOf"].as_array() {
        *page += "| Value | Meaning |\n|---|---|\n";
        for name in names {
            writeln!(
                page,
                "| `{}` | {} |",
                name["const"].as_str().unwrap(),
                description(name)
            )
            .unwrap();
        }
        return;
    }
    *page += "| Field | Type | Meaning |\n|---|---|---|\n";
    let mut fields: Vec<_> = definition["properties"]
        .as_object()
        .unwrap()
        .iter()
        .collect();
    fields.sort_by_key(|(name, _)| place(name));
    for (name, field) in fields {
        writeln!(
            page,
            "| `{name}` | {} | {} |",
            type_name(field),
            description(field)
        )
        .unwrap();
    }
}

/// Checks what follows the page's marker.
pub fn check_tables(name: &str, tables: &str) {
    const START: &str = "<!-- The rest is made from the types, by the tests. -->\n";
    check(name, |page| {
        let (introduction, _) = page.split_once(START).expect("the page has its marker");
        format!("{introduction}{START}{tables}")
    });
}
