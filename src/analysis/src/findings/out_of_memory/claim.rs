//! What a cause may claim of a GPU. Own memory can only be had from [`Unclaimed`], so no byte is
//! in two claims.

use crate::memory::evidence::{Evidence, Held};

/// How a claim competes with the others.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Standing {
    /// It is the cause, whatever else is on the GPU.
    Decisive,
    /// Giving it up would have made room. The largest of these is the cause.
    MakesRoom,
    /// It is at most a contributing cause.
    Contributes,
    /// Likewise, and it follows from another cause, so giving it up would mend nothing.
    Symptom,
    /// It is the cause if nothing makes room, and no cause before it in the list says the same.
    Otherwise,
}

#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub standing: Standing,
    pub bytes: Option<u64>,
}

impl Claim {
    pub const DECISIVE: Self = Self {
        standing: Standing::Decisive,
        bytes: None,
    };

    /// Memory that the user could give up. `None` if it is too little to be blamed.
    pub fn share(evidence: &Evidence, bytes: u64) -> Option<Self> {
        let standing = match evidence.makes_room(bytes) {
            true => Standing::MakesRoom,
            false => Standing::Contributes,
        };
        let bytes = Some(bytes).filter(|&bytes| evidence.is_much(bytes));
        bytes.map(|_| Self { standing, bytes })
    }

    pub fn otherwise(bytes: Option<u64>) -> Self {
        let standing = Standing::Otherwise;
        Self { standing, bytes }
    }

    pub fn as_symptom(self) -> Self {
        let standing = Standing::Symptom;
        Self { standing, ..self }
    }

    /// The same, but never the cause if that holds.
    pub fn unless(self, holds: bool) -> Self {
        let standing = match holds {
            true => Standing::Contributes,
            false => self.standing,
        };
        Self { standing, ..self }
    }
}

/// What the causes so far have left of the process's own allocations.
pub(super) struct Unclaimed<'e> {
    parts: Vec<Held<'e>>,
    /// The shares that they have claimed, of any memory.
    pub shares: Vec<u64>,
}

impl<'e> Unclaimed<'e> {
    pub fn new(evidence: &'e Evidence) -> Self {
        let (parts, shares) = (evidence.held(), Vec::new());
        Self { parts, shares }
    }

    /// Takes what passes the test, up to `most` bytes, and says how much that was.
    pub fn take(&mut self, most: u64, test: impl Fn(&Held) -> bool) -> u64 {
        let mut taken = 0;
        for part in self.parts.iter_mut().filter(|part| test(part)) {
            let bytes = part.bytes.min(most - taken);
            (part.bytes, taken) = (part.bytes - bytes, taken + bytes);
        }
        taken
    }
}
