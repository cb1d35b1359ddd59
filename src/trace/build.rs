//! Stamps the build with its commit, for `--version` and the first line of each trace.

use std::path::Path;
use std::process::Command;

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok()?;
    let text = String::from_utf8(output.stdout).ok()?;
    output.status.success().then(|| text.trim().to_owned())
}

fn main() {
    println!("cargo::rerun-if-env-changed=GPUWATCH_COMMIT");
    let commit = std::env::var("GPUWATCH_COMMIT").ok().or_else(|| {
        // Unpacked sources may sit inside somebody else's repository.
        git(&["ls-files", "--error-unmatch", "build.rs"])?;
        let log = git(&["rev-parse", "--git-path", "logs/HEAD"])?;
        if Path::new(&log).exists() {
            println!("cargo::rerun-if-changed={log}");
        }
        git(&["rev-parse", "--short=12", "HEAD"])
    });
    let commit = commit.as_deref().unwrap_or("unknown");
    println!("cargo::rustc-env=GPUWATCH_COMMIT={commit}");
}
