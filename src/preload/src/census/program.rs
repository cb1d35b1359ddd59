//! The user's own code: its modules, its functions, and the names that it spells out.

use std::cell::OnceCell;

use super::bytecode::Reader;
use super::python::{Class, Code, Object, Pause, Set, Thread};
use crate::hash::Map;
use crate::stack::installed::{Installed, is_in_usual_place};

const MOST_FUNCTIONS: usize = 5000;
const LONGEST_NAME: usize = 40;
/// Cython adds frames to a traceback, with the paths that its sources had when they were built.
const NOT_WRITTEN_BY_USERS: [&str; 6] = [
    "<frozen ",
    "<eval_with_key",
    "torchinductor_",
    ".pyx",
    ".pxd",
    ".pxi",
];

pub fn is_name(text: &str) -> bool {
    text.chars().count() <= LONGEST_NAME
        && text.starts_with(|first: char| !first.is_numeric())
        && text
            .chars()
            .all(|letter| letter == '_' || letter.is_alphanumeric())
}

/// A namespace's variables, without `__doc__` and its like.
pub fn globals_of(namespace: Object<'_>) -> impl Iterator<Item = (&str, Object<'_>)> {
    let is_special = |name: &str| name.ends_with("__") && !name.trim_matches('_').is_empty();
    namespace
        .named_items()
        .filter(move |(name, _)| is_name(name) && !is_special(name))
}

pub struct Module<'p> {
    pub name: &'p str,
    pub object: Object<'p>,
    pub namespace: Object<'p>,
    pub is_users: bool,
}

pub struct Program<'p> {
    pub reader: Reader<'p>,
    /// All that have been imported.
    pub modules: Vec<Module<'p>>,
    pub torch_folder: &'p str,
    installed: &'p Installed,
    packages: Set<&'p str>,
    functions: Vec<Code<'p>>,
    /// Each text constant, with the functions that have it.
    constants: OnceCell<Map<&'p str, Vec<Code<'p>>>>,
}

impl<'p> Program<'p> {
    pub fn new(
        pause: &'p Pause,
        installed: &'p Installed,
        torch_folder: &'p str,
        threads: &[Thread<'p>],
    ) -> Self {
        let mut program = Self {
            reader: Reader::new(pause),
            modules: Vec::new(),
            torch_folder,
            installed,
            packages: Set::default(),
            functions: Vec::new(),
            constants: OnceCell::new(),
        };
        for (name, object) in pause.modules().into_iter().flat_map(Object::named_items) {
            let is_module = object.class().has_ancestor(|name| name == "module");
            if let Some(namespace) = is_module.then(|| object.own_dict()).flatten() {
                let file = || namespace.item("__file__")?.text();
                let is_users = matches!(name, "__main__" | "__mp_main__")
                    || file().is_some_and(|file| program.is_users_file(file));
                program.modules.push(Module {
                    name,
                    object,
                    namespace,
                    is_users,
                });
                program
                    .packages
                    .extend(name.split('.').next().filter(|_| is_users).zip(Some(())));
            }
        }
        program.functions = program.find_functions(threads);
        program
    }

    fn is_users_file(&self, file: &str) -> bool {
        !(file.starts_with(self.torch_folder)
            || is_in_usual_place(file)
            || NOT_WRITTEN_BY_USERS.iter().any(|mark| file.contains(mark))
            || self.installed.contains(file))
    }

    pub fn is_users(&self, code: Code) -> bool {
        self.is_users_file(code.file())
    }

    pub fn is_users_class(&self, class: Class<'p>) -> bool {
        self.packages.contains_key(class.package())
    }

    /// Those that are running, and those in the user's namespaces and classes.
    fn find_functions(&self, threads: &[Thread<'p>]) -> Vec<Code<'p>> {
        let frames = threads.iter().flat_map(|thread| &thread.frames);
        let frames = Vec::from_iter(frames.filter(|frame| self.is_users(frame.code)));
        let own = self
            .modules
            .iter()
            .filter(|it| it.is_users)
            .map(|it| it.namespace);
        let mut seen = Set::default();
        let namespaces = frames.iter().map(|frame| frame.globals).chain(own);
        let mut found = Vec::from_iter(frames.iter().map(|frame| frame.code));
        for namespace in namespaces.filter(|&it| seen.insert(it, ()).is_none()) {
            for (_, value) in globals_of(namespace).take(MOST_FUNCTIONS.saturating_sub(found.len()))
            {
                let class = value.as_class().filter(|&class| self.is_users_class(class));
                let methods = class.into_iter().flat_map(Class::methods);
                found.extend(
                    methods
                        .chain(value.unwrapped_code())
                        .filter(|&it| self.is_users(it)),
                );
            }
        }
        with_nested(found)
    }

    pub fn functions(&self) -> &[Code<'p>] {
        &self.functions
    }

    /// The same, and first the user's methods of a class.
    pub fn functions_with(&self, class: Option<Class<'p>>) -> Vec<Code<'p>> {
        let methods = class.into_iter().flat_map(Class::methods);
        let mut found = with_nested(methods.filter(|&code| self.is_users(code)).collect());
        found.retain(|code| !self.functions.contains(code));
        [&found, self.functions()].concat()
    }

    fn having(&self, text: &str) -> &[Code<'p>] {
        let constants = self.constants.get_or_init(|| {
            let mut found = Map::<_, Vec<_>>::default();
            for &code in &self.functions {
                for text in code.constant_texts().filter(|text| is_name(text)) {
                    found.entry(text).or_default().push(code);
                }
            }
            found
        });
        constants.get(text).map_or(&[], Vec::as_slice)
    }

    pub fn has_constant(&self, text: &str) -> bool {
        !self.having(text).is_empty()
    }

    /// Whether it picks an item by that constant, as in `history["loss"]`.
    pub fn picks_by(&self, key: &str) -> bool {
        let picks = |&code| {
            self.reader
                .statements(code)
                .iter()
                .any(|it| it.keys.contains(&key))
        };
        self.having(key).iter().any(picks)
    }
}

/// Each once, with the functions inside them, and without the bodies of classes.
fn with_nested(codes: Vec<Code<'_>>) -> Vec<Code<'_>> {
    let mut seen = Set::default();
    let all = codes.into_iter().flat_map(Code::with_nested);
    let is_class_body = |code: Code| !code.is_function() && is_name(code.name());
    all.filter(|&code| seen.insert(code, ()).is_none() && !is_class_body(code))
        .collect()
}
