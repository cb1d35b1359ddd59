//! Code objects.

use std::ffi::CStr;

use gpuwatch_trace::CodeLine;

use super::Object;
use crate::stack::python;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Code<'p>(pub(in super::super) Object<'p>);

impl<'p> Code<'p> {
    /// One of its tuples. It keeps the items, even where the tuple is made on request.
    fn tuple(self, name: &CStr) -> Vec<Object<'p>> {
        let tuple = self.0.builtin_attribute(name);
        let items = tuple.iter().flat_map(|tuple| tuple.get().elements());
        // SAFETY: the code object keeps its names and constants.
        let kept = items.filter_map(|item| unsafe { Object::at(item.address()) });
        kept.collect()
    }

    fn texts(self, name: &CStr) -> Vec<&'p str> {
        let items = self.tuple(name).into_iter();
        items.map(|item| item.text().unwrap_or("")).collect()
    }

    fn number(self, name: &CStr) -> usize {
        let value = self.0.builtin_attribute(name);
        value.and_then(|value| value.get().number()).unwrap_or(0) as usize
    }

    fn header(self) -> [Option<&'p str>; 2] {
        // SAFETY: it is a code object, which keeps both.
        unsafe { python::code_texts(self.0.address()).map(|text| Object::at(text)?.text()) }
    }

    /// Empty if the path is not UTF-8.
    pub fn file(self) -> &'p str {
        self.header()[0].unwrap_or("")
    }

    pub fn name(self) -> &'p str {
        self.header()[1].unwrap_or("")
    }

    pub fn first_line(self) -> u32 {
        self.number(c"co_firstlineno") as u32
    }

    /// The file, as a stack's frames spell it.
    pub fn recorded_file(self) -> String {
        // SAFETY: it is a code object.
        unsafe { python::code_file(self.0.address()) }.unwrap_or_default()
    }

    pub fn at(self, line: u32) -> CodeLine {
        CodeLine {
            file: self.recorded_file(),
            line,
            function: self.name().to_owned(),
        }
    }

    /// Its bytecode in stretches: where each ends, and its line.
    pub fn lines(self) -> Vec<(usize, Option<u32>)> {
        // SAFETY: it is a code object.
        unsafe { python::code_lines(self.0.address()) }
    }

    pub fn bytecode(self) -> Vec<u8> {
        let code = self.0.builtin_attribute(c"co_code");
        let bytes = code.as_ref().and_then(|code| code.get().bytes());
        bytes.unwrap_or_default().to_vec()
    }

    /// The globals and attributes that it uses.
    pub fn names(self) -> Vec<&'p str> {
        self.texts(c"co_names")
    }

    pub fn constants(self) -> Vec<Object<'p>> {
        self.tuple(c"co_consts")
    }

    /// The text among its constants, and in their tuples, such as the names of keyword arguments.
    pub fn constant_texts(self) -> impl Iterator<Item = &'p str> {
        let with_items = |constant: Object<'p>| constant.elements().chain([constant]);
        self.constants()
            .into_iter()
            .flat_map(with_items)
            .filter_map(Object::text)
    }

    pub fn arguments(self) -> Vec<&'p str> {
        let names = self.texts(c"co_varnames").into_iter();
        names.take(self.number(c"co_argcount")).collect()
    }

    /// The variables that it shares with enclosing or enclosed functions.
    pub fn cells(self) -> Vec<&'p str> {
        [self.texts(c"co_cellvars"), self.texts(c"co_freevars")].concat()
    }

    /// Its variables, in the order in which a frame keeps them.
    pub fn variables(self) -> Vec<&'p str> {
        let (plain, mut cells) = (self.texts(c"co_varnames"), self.texts(c"co_cellvars"));
        if python::version().is_some_and(|version| version.minor >= 11) {
            cells.retain(|name| !plain.contains(name));
        }
        [plain, cells, self.texts(c"co_freevars")].concat()
    }

    pub fn stack_size(self) -> usize {
        self.number(c"co_stacksize")
    }

    /// Not a module's or a class's body.
    pub fn is_function(self) -> bool {
        const CO_NEWLOCALS: usize = 2;
        self.number(c"co_flags") & CO_NEWLOCALS != 0
    }

    pub fn mentions(self, name: &str) -> bool {
        self.names().contains(&name)
            || self.variables().contains(&name)
            || self.constants().iter().any(|it| it.text() == Some(name))
    }

    /// Itself, and the functions that are defined in it.
    pub fn with_nested(self) -> Vec<Self> {
        let (mut found, mut next) = (vec![self], 0);
        while let Some(outer) = found.get(next) {
            found.extend(outer.constants().into_iter().filter_map(Object::as_code));
            next += 1;
        }
        found
    }
}
