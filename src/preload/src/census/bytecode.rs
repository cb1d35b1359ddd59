//! What a function's statements load and store, on every version of CPython.

use std::cell::RefCell;
use std::rc::Rc;

use super::python::{Code, Frame, Object, Pause};
use crate::hash::Map;

/// The methods that add to a container.
pub const ADDERS: [&str; 8] = [
    "append",
    "appendleft",
    "extend",
    "add",
    "insert",
    "setdefault",
    "update",
    "put",
];
/// The methods of a dictionary that take a key.
const TAKE_KEY: [&str; 3] = ["get", "setdefault", "pop"];
/// `BINARY_OP`'s argument for a subscript, from 3.14.
const SUBSCRIPT: usize = 26;

/// A name, after the one that it is a part of: `("self", "total")`. A variable is a part of `""`.
pub type Access<'p> = (&'p str, &'p str);

#[derive(Default)]
pub struct Statement<'p> {
    /// The offset and the line of its last instruction.
    pub end: usize,
    pub line: u32,
    /// Text constants count as names.
    pub reads: Vec<Access<'p>>,
    pub writes: Vec<Access<'p>>,
    pub globals: Vec<&'p str>,
    /// The constants by which it picks an item, as in `history["loss"]`.
    pub keys: Vec<&'p str>,
    pub sets_item: bool,
    pub adds: bool,
    pub in_loop: bool,
    /// It begins or turns a loop.
    pub leaves: bool,
    pub has_none: bool,
    pub in_comprehension: bool,
}

impl<'p> Statement<'p> {
    pub fn loads(&self, name: &str) -> bool {
        self.reads.iter().any(|read| read.1 == name)
    }

    pub fn stores(&self, name: &str) -> bool {
        self.writes.iter().any(|write| write.1 == name)
    }

    /// The plain variables that it assigns.
    pub fn variables(&self) -> impl Iterator<Item = &'p str> {
        self.writes
            .iter()
            .filter(|it| it.0.is_empty())
            .map(|it| it.1)
    }
}

enum Action<'p> {
    Load { name: &'p str, is_variable: bool },
    Store { name: &'p str, is_variable: bool },
    Constant(Option<Object<'p>>),
    Other,
}

/// One function's tables.
struct Operands<'p> {
    minor: u32,
    names: Vec<&'p str>,
    variables: Vec<&'p str>,
    cells: Vec<&'p str>,
    constants: Vec<Object<'p>>,
}

impl<'p> Operands<'p> {
    fn access(&self, verb: &str, sort: &str, argument: usize) -> Action<'p> {
        // Newer versions put flags in the low bits of some loads.
        let flags = |since, bits| {
            if verb == "LOAD" && self.minor >= since {
                bits
            } else {
                0
            }
        };
        let (table, place, is_variable) = match sort {
            "CONST" => return Action::Constant(self.constants.get(argument).copied()),
            "FAST" | "FAST_CHECK" | "FAST_BORROW" => (&self.variables, argument, true),
            "DEREF" | "CLOSURE" if self.minor >= 11 => (&self.variables, argument, true),
            "DEREF" | "CLOSURE" => (&self.cells, argument, true),
            "NAME" => (&self.names, argument, true),
            "GLOBAL" => (&self.names, argument >> flags(11, 1), true),
            "ATTR" => (&self.names, argument >> flags(12, 1), false),
            "SUPER_ATTR" => (&self.names, argument >> 2, false),
            "METHOD" => (&self.names, argument, false),
            _ => return Action::Other,
        };
        match (verb, table.get(place)) {
            ("LOAD", Some(name)) => Action::Load { name, is_variable },
            ("STORE", Some(name)) => Action::Store { name, is_variable },
            _ => Action::Other,
        }
    }

    /// From 3.13 one instruction can do two things, as `STORE_FAST_LOAD_FAST` does.
    fn actions(&self, operation: &str, argument: usize) -> [Option<Action<'p>>; 2] {
        let (verb, sort) = operation.split_once('_').unwrap_or((operation, ""));
        match ["LOAD", "STORE"]
            .into_iter()
            .find(|second| sort.contains(second))
        {
            Some(second) if sort.starts_with("FAST") => [
                Some(self.access(verb, "FAST", argument >> 4)),
                Some(self.access(second, "FAST", argument & 15)),
            ],
            _ => [Some(self.access(verb, sort, argument)), None],
        }
    }

    /// Where a jump goes, if that is backward. `next` is the following instruction's offset.
    fn loop_start(&self, operation: &str, argument: usize, next: usize) -> Option<usize> {
        let target = match self.minor {
            _ if !operation.contains("JUMP") || operation.contains("FORWARD") => return None,
            9 => argument,
            10 => 2 * argument,
            _ if operation.contains("BACKWARD") => next.checked_sub(2 * argument)?,
            _ => return None,
        };
        (target < next).then_some(target)
    }
}

/// Reads each function once.
pub struct Reader<'p> {
    minor: u32,
    /// The operations' names, by their numbers.
    operations: [&'p str; 256],
    known: RefCell<Map<Code<'p>, Rc<[Statement<'p>]>>>,
}

impl<'p> Reader<'p> {
    pub fn new(pause: &'p Pause) -> Self {
        let mut operations = [""; 256];
        let table = pause.global("opcode", "opmap");
        for (name, number) in table.into_iter().flat_map(Object::named_items) {
            if let Some(place) = number
                .number()
                .and_then(|it| operations.get_mut(it as usize))
            {
                *place = name;
            }
        }
        Self {
            minor: pause.version.minor,
            operations,
            known: RefCell::default(),
        }
    }

    /// Each instruction's offset, that of the next, its operation and its argument.
    fn instructions(&self, code: Code) -> Vec<(usize, usize, &'p str, usize)> {
        let (mut found, mut extended) = (Vec::<(_, _, _, _)>::new(), 0);
        for (place, pair) in code.bytecode().chunks_exact(2).enumerate() {
            let argument = std::mem::take(&mut extended) | usize::from(pair[1]);
            match (self.operations[usize::from(pair[0])], found.last_mut()) {
                ("EXTENDED_ARG", _) => extended = argument << 8,
                ("CACHE", Some(last)) => last.1 += 2,
                (operation, _) => found.push((2 * place, 2 * place + 2, operation, argument)),
            }
        }
        found
    }

    /// Calls `visit` with each action, its instruction and its line.
    fn each_action(&self, code: Code<'p>, mut visit: impl FnMut(Action<'p>, Instruction<'p>)) {
        let operands = Operands {
            minor: self.minor,
            names: code.names(),
            variables: code.variables(),
            cells: code.cells(),
            constants: code.constants(),
        };
        let (mut lines, mut line) = (code.lines().into_iter().peekable(), code.first_line());
        for (offset, next, operation, argument) in self.instructions(code) {
            while lines.next_if(|stretch| stretch.0 <= offset).is_some() {}
            line = lines.peek().and_then(|stretch| stretch.1).unwrap_or(line);
            let instruction = Instruction {
                offset,
                line,
                operation,
                picks_item: operation.ends_with("_SUBSCR")
                    || (operation == "BINARY_OP" && argument == SUBSCRIPT),
                loop_start: operands.loop_start(operation, argument, next),
            };
            for action in operands.actions(operation, argument).into_iter().flatten() {
                visit(action, instruction);
            }
        }
    }

    /// A statement ends with its stores. The test of an `if` counts toward the next one.
    fn read(&self, code: Code<'p>) -> Vec<Statement<'p>> {
        const ENDS: [&str; 4] = ["POP_TOP", "RETURN_VALUE", "RETURN_CONST", "FOR_ITER"];
        let (mut found, mut loops) = (Vec::new(), Vec::new());
        let (mut last, mut ended) = (Statement::default(), false);
        let (mut loaded, mut constant) = (None, None);
        self.each_action(code, |action, it| {
            let stores = matches!(action, Action::Store { .. });
            if ended && !(stores && it.line == last.line) {
                found.push(std::mem::take(&mut last));
            }
            let sets_item = matches!(it.operation, "STORE_SUBSCR" | "STORE_SLICE");
            (last.end, last.line) = (it.offset, it.line);
            ended = stores || sets_item || ENDS.contains(&it.operation);
            last.sets_item |= sets_item;
            last.adds |= it.operation == "STORE_SUBSCR";
            last.leaves |= it.loop_start.is_some() || it.operation == "FOR_ITER";
            last.in_comprehension |= matches!(it.operation, "LIST_APPEND" | "MAP_ADD");
            loops.extend(it.loop_start.map(|start| start..=it.offset));
            // `table["key"] += 1` copies both operands before it picks the item.
            if !matches!(it.operation, "COPY" | "DUP_TOP_TWO") {
                last.keys.extend(constant.take().filter(|_| it.picks_item));
            }
            let before = loaded.take();
            let owner = |is_variable| {
                if is_variable {
                    ""
                } else {
                    before.unwrap_or("?")
                }
            };
            match action {
                Action::Store { name, is_variable } => last.writes.push((owner(is_variable), name)),
                Action::Load { name, is_variable } => {
                    last.reads.push((owner(is_variable), name));
                    last.adds |= !is_variable && ADDERS.contains(&name);
                    last.globals
                        .extend((it.operation == "LOAD_GLOBAL").then_some(name));
                    loaded = Some(name);
                }
                Action::Constant(value) => {
                    last.has_none |= value.is_some_and(Object::is_none);
                    constant = value.and_then(Object::text);
                    loaded = constant;
                    last.reads.extend(constant.map(|text| (owner(false), text)));
                    last.keys
                        .extend(constant.filter(|_| TAKE_KEY.contains(&owner(false))));
                }
                Action::Other => {}
            }
        });
        found.push(last);
        for statement in &mut found {
            statement.in_loop = loops.iter().any(|span| span.contains(&statement.end));
        }
        found
    }

    pub fn statements(&self, code: Code<'p>) -> Rc<[Statement<'p>]> {
        let mut known = self.known.borrow_mut();
        known
            .entry(code)
            .or_insert_with(|| self.read(code).into())
            .clone()
    }

    /// Each attribute that a function reads, with its line.
    pub fn attribute_loads(&self, code: Code<'p>) -> Vec<(&'p str, u32)> {
        let mut found = Vec::new();
        self.each_action(code, |action, instruction| {
            if let Action::Load {
                name,
                is_variable: false,
            } = action
            {
                found.push((name, instruction.line));
            }
        });
        found
    }

    /// For a method that is only `return self.one.two`: those attributes.
    pub fn returned_attributes(&self, code: Code<'p>) -> Option<Vec<&'p str>> {
        let (mut names, mut is_plain) = (Vec::new(), true);
        self.each_action(code, |action, it| match action {
            Action::Load { name, is_variable } if is_variable == names.is_empty() => {
                names.push(name)
            }
            _ => is_plain &= matches!(it.operation, "RESUME" | "RETURN_VALUE"),
        });
        let (owner, attributes) = names.split_first()?;
        (is_plain && code.arguments() == [*owner] && !attributes.is_empty())
            .then(|| attributes.to_vec())
    }

    /// Looks at the statement that a frame is in, and those that follow it in the text.
    pub fn ahead<T>(&self, frame: Frame<'p>, look: impl FnOnce(&[Statement<'p>]) -> T) -> T {
        let all = self.statements(frame.code);
        look(&all[all.partition_point(|it| it.end < frame.offset)..])
    }

    /// What the running statement will overwrite and does not read: variables, and their attributes.
    pub fn replaced(&self, frame: Frame<'p>) -> Vec<Access<'p>> {
        self.ahead(frame, |ahead| {
            let running = ahead.first().filter(|it| it.line <= frame.line());
            let replaced = running.into_iter().flat_map(|running| {
                running.writes.iter().filter(|(owner, name)| {
                    !running.loads(name)
                        && (owner.is_empty() || running.reads.contains(&("", owner)))
                })
            });
            replaced.copied().collect()
        })
    }

    /// Whether a name with that word in it is used further on, before a loop begins or turns.
    pub fn calls_next(&self, frame: Frame<'p>, word: &str) -> bool {
        let mut names = frame.code.names();
        names.retain(|name| name.contains(word));
        !names.is_empty()
            && self.ahead(frame, |ahead| {
                let mut straight = ahead.iter().take_while(|it| !it.leaves);
                straight.any(|it| names.iter().any(|name| it.loads(name)))
            })
    }
}

#[derive(Clone, Copy)]
struct Instruction<'p> {
    offset: usize,
    line: u32,
    operation: &'p str,
    picks_item: bool,
    loop_start: Option<usize>,
}
