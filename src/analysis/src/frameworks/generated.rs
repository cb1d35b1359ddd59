//! Tells the Python files that `torch.compile` writes from the user's own.

/// Inductor names a file `c` and a hash, in a folder named for the hash's first two letters.
fn has_inductors_name(file: &str) -> bool {
    let mut parts = file.rsplit('/');
    let hash = parts
        .next()
        .and_then(|name| name.strip_prefix('c')?.strip_suffix(".py"));
    hash.zip(parts.next()).is_some_and(|(hash, folder)| {
        hash.len() >= 32
            && hash.bytes().all(|letter| letter.is_ascii_alphanumeric())
            && hash.get(..2) == Some(folder)
    })
}

/// `cache` is `TORCHINDUCTOR_CACHE_DIR`, and `cwd` the directory in which the process started.
pub(crate) fn is_generated(file: &str, cache: Option<&str>, cwd: Option<&str>) -> bool {
    let within = |path: &str, folder: &str| std::path::Path::new(path).starts_with(folder);
    // A cache such as `/tmp` can have the job's own directory in it too.
    let cache =
        cache.filter(|cache| !cache.is_empty() && cwd.is_some_and(|cwd| !within(cwd, cache)));
    file.contains("/torchinductor_")
        || has_inductors_name(file)
        || cache.is_some_and(|cache| within(file, cache))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn generated_files_are_known_by_their_names_or_their_folder() {
        let hashed = format!("/anywhere/k2/ck2{}.py", "a".repeat(49));
        assert!(is_generated(&hashed, None, None));
        assert!(is_generated(
            "/cache/graph.py",
            Some("/cache/"),
            Some("/job")
        ));
        assert!(!is_generated("/job/on/config.py", None, Some("/job")));
        assert!(!is_generated(
            "/caches/graph.py",
            Some("/cache"),
            Some("/job")
        ));
        assert!(!is_generated(
            "/tmp/job/train.py",
            Some("/tmp"),
            Some("/tmp/job")
        ));
    }
}
