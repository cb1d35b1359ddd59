//! The published JSON Schema of the report is the one that the types give.

use std::path::Path;

use gpuwatch_analysis::Report;
use schemars::generate::SchemaSettings;

#[test]
fn the_published_schema_is_current() {
    let generator = SchemaSettings::draft2020_12()
        .for_serialize()
        .into_generator();
    let current =
        serde_json::to_string_pretty(&generator.into_root_schema_for::<Report>()).unwrap() + "\n";
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/schemas/report.schema.json");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(&path, &current).unwrap();
    }
    let published = std::fs::read_to_string(&path).unwrap();
    assert!(
        published == current,
        "{} is out of date: run the tests with UPDATE_DOCS=1",
        path.display()
    );
}
