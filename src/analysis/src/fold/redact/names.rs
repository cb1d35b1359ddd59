//! Public forms of single names and paths.
//!
//! The rules compare names, and read a few words in them. So different names stay different, and
//! those words stay.

use std::cell::RefCell;
use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};

use crate::frameworks::launchers::{self, Launcher};
use crate::frameworks::{libraries, python};
use crate::words::file_name;

pub(super) const HIDDEN: &str = "redacted";

/// What the rules read in the names of the user's functions, variables and classes. In these
/// places a word is the trade's, though a host or a user may be called the same.
#[rustfmt::skip]
const TRADE_WORDS: &[&str] = &[
    "train", "test", "validation", "validate", "evaluation", "evaluate", "prediction", "inference",
    "forward", "backward", "generate", "model", "module", "optimizer", "state", "grad", "reducer",
    "hooks", "self", "closure", "init", "call", "main", "cache", "logits", "attention", "loss",
];

/// Folders of packages that the rules know, wherever they are installed.
const PACKAGE_FOLDERS: &[&str] = &["/transformers/", "/torch/"];

#[derive(Default)]
pub(super) struct Names {
    /// Host and user names, in lower case.
    private: BTreeSet<String>,
    files: Aliases,
    identifiers: Aliases,
    keys: Aliases,
}

/// Gives each original one public form, which no other has.
#[derive(Default)]
struct Aliases(RefCell<(HashMap<String, String>, HashSet<String>)>);

impl Aliases {
    /// The first of `form(1)`, `form(2)`, … that is free.
    fn of(&self, original: &str, form: impl Fn(usize) -> String) -> String {
        let (given, taken) = &mut *self.0.borrow_mut();
        if let Some(alias) = given.get(original) {
            return alias.clone();
        }
        // Past a few clashes, the count of all aliases gives a free number at once.
        let mut forms = (1..10).chain(given.len() + 1..).map(form);
        let alias = forms.find(|it| !taken.contains(it)).unwrap_or_default();
        taken.insert(alias.clone());
        given.insert(original.to_owned(), alias.clone());
        alias
    }
}

impl Names {
    pub fn add_private(&mut self, name: &str) {
        if !name.is_empty() {
            self.private.insert(name.to_ascii_lowercase());
        }
    }

    /// A source file or library: from its package's root, or else by its name alone.
    pub fn file(&self, file: &str) -> String {
        let public = if let Some(rest) = python::within_packages(file) {
            format!("site-packages/{}", self.hide(rest, is_known_package(rest)))
        } else if let Some(rest) = python::within_standard_library(file) {
            format!("/lib/python3{}", self.hide(rest, false))
        } else if file.starts_with("<frozen ") || python::is_inline(file) {
            file.to_owned()
        } else if file.starts_with('<') {
            "<code>".to_owned()
        } else if let Some(folder) = known_folders().find(|folder| file.contains(folder)) {
            format!("<path>{folder}{}", self.identifier(file_name(file)))
        } else {
            let name = file_name(file);
            self.hide(name, libraries::name(name, "") != name)
        };
        self.files.of(file, |number| match number {
            1 => public.clone(),
            _ => format!("<path {number}>/{}", public.trim_start_matches('/')),
        })
    }

    /// A function, a variable or a class.
    pub fn identifier(&self, name: &str) -> String {
        let lower = name.to_ascii_lowercase();
        let mut hidden = self.private_bytes(&lower, |private| {
            !TRADE_WORDS.iter().any(|word| word.contains(private))
        });
        // A host called `eval-3` hides no more than its number in `eval_3`.
        for word in ["test", "eval", "valid", "predict", "infer"] {
            let starts = lower.match_indices(word).map(|found| found.0);
            for start in starts.filter(|&start| !is_letter(&lower, start.wrapping_sub(1))) {
                hidden[start..start + word.len()].fill(false);
            }
        }
        let public = without(name, &hidden);
        self.identifiers.of(name, |number| match number {
            1 => public.clone(),
            _ => format!("{public}_{number}"),
        })
    }

    /// A step in the path to a holder. `[*]` stands for many items, `[...]` for a comprehension,
    /// and a key for one item.
    pub fn step(&self, step: &str) -> String {
        match step.strip_prefix('[') {
            Some("*]" | "...]") => step.to_owned(),
            Some(_) => self.keys.of(step, |number| format!("[<key {number}>]")),
            None => self.identifier(step),
        }
    }

    /// A sentence of the recorder's.
    pub fn sentence(&self, text: &str) -> String {
        self.hide(&without_paths(text), false)
    }

    /// A thread has its program's name, cut short, unless a library gave it another.
    pub fn thread(&self, name: &str) -> String {
        let mut starts = libraries::THREADS.iter();
        match starts.find_map(|start| Some((start, name.strip_prefix(start)?))) {
            Some((start, rest)) => format!("{start}{}", self.hide(rest, false)),
            None if is_python(name) => name.to_owned(),
            None => HIDDEN.to_owned(),
        }
    }

    /// The text without any host's or user's name in it, unless it is `public` as a whole.
    pub fn hide(&self, text: &str, public: bool) -> String {
        let hidden = self.private_bytes(&text.to_ascii_lowercase(), |_| !public);
        without(text, &hidden)
    }

    /// Which bytes spell a private name that `counts`. A short name has to be a whole word.
    fn private_bytes(&self, lower: &str, counts: impl Fn(&str) -> bool) -> Vec<bool> {
        let mut hidden = vec![false; lower.len()];
        for private in &self.private {
            for (start, found) in lower.match_indices(private.as_str()) {
                let end = start + found.len();
                let is_word = !is_letter(lower, start.wrapping_sub(1)) && !is_letter(lower, end);
                if (found.len() > 4 || is_word) && counts(private) {
                    hidden[start..end].fill(true);
                }
            }
        }
        hidden
    }
}

fn is_letter(text: &str, at: usize) -> bool {
    let byte = text.as_bytes().get(at);
    byte.is_some_and(u8::is_ascii_alphanumeric)
}

fn without(text: &str, hidden: &[bool]) -> String {
    let mut public = String::new();
    for (at, character) in text.char_indices() {
        if !hidden[at] {
            public.push(character);
        } else if at == 0 || !hidden[at - 1] {
            public.push_str(HIDDEN);
        }
    }
    public
}

fn known_folders() -> impl Iterator<Item = &'static str> {
    let pools = libraries::POOLS.iter().flat_map(|pool| pool.1);
    let folders = pools.filter(|part| part.starts_with('/'));
    PACKAGE_FOLDERS.iter().chain(folders).copied()
}

/// Whether a path within `site-packages` is of a published package, which names nobody here.
fn is_known_package(rest: &str) -> bool {
    known_folders().any(|folder| rest.starts_with(&folder[1..]))
}

/// Whether the names in a file are published ones.
pub(super) fn is_published(file: &str) -> bool {
    python::within_packages(file).is_some_and(is_known_package)
}

/// An interpreter or a launcher keeps its name. Any other word may be a title that says anything.
pub(super) fn command(command: &[String]) -> Vec<String> {
    let Some(first) = command.first() else {
        return Vec::new();
    };
    let is_known = |server| launchers::TITLES.iter().any(|known| known.0 == server);
    let program = match first.split_once("::") {
        Some((server, _)) if is_known(server) => format!("{server}::{HIDDEN}"),
        _ if is_python(file_name(first)) => file_name(first).to_owned(),
        _ => "<program>".to_owned(),
    };
    let launcher = command
        .iter()
        .take(4)
        .find(|word| Launcher::run_by(std::slice::from_ref(word)).is_some());
    let mut words = vec![program];
    words.extend(launcher.map(|word| file_name(word).to_owned()));
    words.extend((command.len() > words.len()).then(|| "<arguments>".to_owned()));
    words
}

fn is_python(name: &str) -> bool {
    let version = name.strip_prefix("python");
    version.is_some_and(|version| {
        version
            .chars()
            .all(|c| c.is_ascii_digit() || matches!(c, '.' | 't'))
    })
}

/// A path may have spaces in it, so everything from its first word to its last goes.
pub(super) fn without_paths(text: &str) -> String {
    let Some((first, last)) = text.find('/').zip(text.rfind('/')) else {
        return text.to_owned();
    };
    let start = text[..first].rfind(' ').map_or(0, |space| space + 1);
    let end = text[last..]
        .find(' ')
        .map_or(text.len(), |space| last + space);
    format!("{}<path>{}", &text[..start], &text[end..])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hiding(private: &[&str]) -> Names {
        let mut names = Names::default();
        private.iter().for_each(|name| names.add_private(name));
        names
    }

    #[test]
    fn a_short_name_is_hidden_only_as_a_whole_word() {
        let names = hiding(&["ann", "orion"]);
        assert_eq!(names.file("/a/planner_Ann.py"), "planner_redacted.py");
        assert_eq!(names.identifier("éOrionNet"), "éredactedNet");
    }

    #[test]
    fn different_names_stay_different() {
        let names = hiding(&["alice", "carol"]);
        let files = ["/a/utils.py", "/b/utils.py", "/a/utils.py"].map(|it| names.file(it));
        assert_eq!(files, ["utils.py", "<path 2>/utils.py", "utils.py"]);
        let nets = ["alice_net", "carol_net"].map(|it| names.identifier(it));
        assert_eq!(nets, ["redacted_net", "redacted_net_2"]);
        let steps = ["['a']", "[*]", "['b']", "['a']"].map(|it| names.step(it));
        assert_eq!(steps, ["[<key 1>]", "[*]", "[<key 2>]", "[<key 1>]"]);
        let many = HashSet::from_iter((0..50).map(|n| names.file(&format!("/{n}/x.py"))));
        assert_eq!(many.len(), 50);
    }

    #[test]
    fn what_the_rules_read_stays() {
        let names = hiding(&["eval", "infer7", "trainer", "state"]);
        assert_eq!(names.identifier("run_eval"), "run_eval");
        assert_eq!(names.identifier("on_infer7"), "on_inferredacted");
        assert_eq!(names.step(".state"), ".state");
        let trainer = "site-packages/transformers/trainer.py";
        assert_eq!(names.file(&format!("/v/{trainer}")), trainer);
        assert_eq!(names.file("/deps/cupy/a/b.so"), "<path>/cupy/b.so");
    }

    #[test]
    fn a_path_with_spaces_goes_whole() {
        assert_eq!(
            without_paths("cannot write /home/a b/c: full"),
            "cannot write <path> full"
        );
    }
}
