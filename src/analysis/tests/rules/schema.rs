//! The report's JSON Schema and the manual's tables of fields are the ones that the types give.

#[path = "../../../trace/tests/manual/mod.rs"]
mod manual;

use gpuwatch_analysis::Report;
use schemars::Schema;
use schemars::generate::SchemaSettings;

fn schema() -> Schema {
    let settings = SchemaSettings::draft2020_12().for_serialize();
    settings.into_generator().into_root_schema_for::<Report>()
}

#[test]
fn the_published_schema_is_current() {
    let current = serde_json::to_string_pretty(&schema()).unwrap() + "\n";
    manual::check("schemas/report.schema.json", |_| current);
}

#[test]
fn the_manual_lists_every_field() {
    let (schema, mut page) = (schema().to_value(), "\n## Fields\n".to_owned());
    manual::section(&mut page, "Report", &schema, |_| None);
    for (name, definition) in schema["$defs"].as_object().unwrap() {
        manual::section(&mut page, name, definition, |_| None);
    }
    manual::check_tables("json-report.md", &page);
}
