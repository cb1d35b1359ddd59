//! The job's threads: their frames, and the exceptions that they are handling.

use super::object::word;
use super::{Code, Object, Pause, Set};
use crate::stack::python;

/// From 3.14 the low bits of a frame's references are tags. Both are set in a small integer.
const TAG_BITS: usize = 3;

pub struct Thread<'p> {
    /// Its `PyThreadState`.
    pub state: usize,
    /// Outermost first.
    pub frames: Vec<Frame<'p>>,
    pub exception: Option<Object<'p>>,
}

#[derive(Clone, Copy)]
pub struct Frame<'p> {
    pub code: Code<'p>,
    pub globals: Object<'p>,
    /// Its place in the bytecode.
    pub offset: usize,
    /// The address of its variables, which its stack of operands follows.
    slots: Option<usize>,
}

impl Pause {
    /// Those that are running Python, the oldest first. `paused` is one that stands in a hook.
    pub fn threads(&self, paused: usize) -> Vec<Thread<'_>> {
        let mut found = Vec::new();
        // SAFETY: a thread's state, its frames and its exception go only while it holds the GIL.
        unsafe {
            let interpreter = call!(c"PyInterpreterState_Get"() -> usize).unwrap_or(0);
            let mut next = call!(c"PyInterpreterState_ThreadHead"(interpreter => usize) -> usize);
            while let Some(state) = next.filter(|&state| state != 0) {
                let frame = |(depth, raw): (usize, python::RunningFrame)| {
                    // 3.11.0 frees a returning frame's variables before it unlinks the frame.
                    let is_returning =
                        (self.version.minor, self.version.patch, depth) == (11, 0, 0);
                    Some(Frame {
                        code: Object::at(raw.code)?.as_code()?,
                        globals: Object::at(raw.globals)?,
                        offset: raw.offset,
                        slots: (!is_returning || state == paused).then_some(raw.slots),
                    })
                };
                let frames = python::running_frames(state).into_iter().enumerate().rev();
                let frames = Vec::from_iter(frames.filter_map(frame));
                let mut handled = python::handled_exceptions(state).filter_map(|it| Object::at(it));
                let exception = handled.find(|it| it.class().is_exception());
                if !frames.is_empty() {
                    found.push(Thread {
                        state,
                        frames,
                        exception,
                    });
                }
                next = call!(c"PyThreadState_Next"(state => usize) -> usize);
            }
        }
        found.reverse();
        found
    }

    /// A traceback's frames, outermost first. They keep their variables after they have ended.
    ///
    /// # Safety
    /// `traceback` must be 0, or a traceback that something keeps throughout the pause.
    pub unsafe fn frames_of(&self, traceback: usize) -> Vec<Frame<'_>> {
        const DEEPEST: usize = 1 << 14;
        // SAFETY: the caller vouches for it. It keeps its frames, and they their code and globals.
        unsafe {
            let links = Object::at(traceback)
                .into_iter()
                .flat_map(Object::traceback);
            let frames = links.take(DEEPEST).filter_map(|(_, frame)| {
                let code = frame.frame_code()?;
                let raw = python::frame_of(frame.address(), code.0.address())?;
                Some(Frame {
                    code,
                    globals: Object::at(raw.globals)?,
                    offset: raw.offset,
                    slots: Some(raw.slots),
                })
            });
            frames.collect()
        }
    }
}

impl<'p> Frame<'p> {
    pub fn line(self) -> u32 {
        let stretch = self.code.lines().into_iter().find(|it| self.offset < it.0);
        stretch
            .and_then(|it| it.1)
            .unwrap_or_else(|| self.code.first_line())
    }

    /// What a slot points to. Past the top of the stack, that may be gone.
    fn slot(self, place: usize) -> Option<usize> {
        // SAFETY: the callers stay within the variables and the stack, as the code gives their sizes.
        let value = unsafe { word(self.slots? + 8 * place) };
        (value & TAG_BITS != TAG_BITS).then_some(value & !TAG_BITS)
    }

    /// Those that are bound. `f_locals` would leave a copy on the frame that keeps them alive.
    pub fn variables(self) -> Vec<(&'p str, Object<'p>)> {
        let cells = self.code.cells();
        let read = |(place, name): (usize, &'p str)| {
            // SAFETY: a variable's slot is null, or keeps its object.
            let value = unsafe { Object::at(self.slot(place)?) }?;
            match value.is_exactly(c"cell") && cells.contains(&name) {
                true => Some((name, value.cell_contents()?)),
                false => Some((name, value)),
            }
        };
        self.code
            .variables()
            .into_iter()
            .enumerate()
            .filter_map(read)
            .collect()
    }

    pub fn variable(self, name: &str) -> Option<Object<'p>> {
        self.variables()
            .into_iter()
            .find(|it| it.0 == name)
            .map(|it| it.1)
    }

    /// The addresses that are on its stack of operands, or lately were: the interpreter keeps the
    /// top in a register. They can only be compared with objects that are known to live.
    pub fn operands(self) -> Set<usize> {
        let start = self.code.variables().len();
        let places = start..start + self.code.stack_size();
        places
            .filter_map(|place| Some((self.slot(place)?, ())))
            .collect()
    }
}
