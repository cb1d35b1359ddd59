//! Groups of like tensors, and the tensor that was refused.

use std::fmt;

use gpuwatch_trace::{
    self as trace, CensusGroup, CensusHolder, HolderState, Kind, Ordinal, TensorRole, Through,
};

use crate::fold::Refused;
use crate::frameworks::Sign;
use crate::frameworks::pytorch::{EMBEDDING_FILE, Operation};
use crate::memory::births;
use crate::words::count;
use crate::{Stack, Trace};

words! {
    /// What some tensors are, going by the operators that made them and the model's weights.
    pub enum TensorKind {
        /// Scores over a vocabulary or classes for every position, with their copies.
        Logits = "logits",
        /// Positions by positions, from a product of queries and keys.
        AttentionScores = "attention-scores",
        /// Several casts of one weight, alive at once.
        WeightCopies = "weight-copies",
        /// 32-bit weights that are not trained, in a job that computes in 16 bits.
        FrozenWeights = "frozen-weights",
        /// Keys and values that are kept while generating.
        KvCache = "kv-cache",
    }
}

output! {
    /// The tensor that was refused, as it was recorded.
    pub struct Request {
        /// The outermost PyTorch operator that was running.
        pub operator: Option<String>,
        /// Its shape.
        pub shape: Option<Vec<u64>>,
        /// Its type, such as `float32`.
        pub dtype: Option<String>,
    }

    /// Like tensors. Where a kind joins several shapes or types, these are the largest group's.
    #[derive(Default)]
    pub struct TensorGroup {
        /// What they are; null if they are of no known kind.
        pub kind: Option<TensorKind>,
        /// Their shape.
        pub shape: Vec<u64>,
        /// Their type, such as `float32`.
        pub dtype: String,
        /// How many there are.
        pub count: u64,
        /// Their bytes.
        pub bytes: u64,
        /// What they are for, where an object shows it.
        pub role: Option<TensorRole>,
        /// For activations: the autograd node that keeps them.
        pub saved_by: Option<String>,
        #[serde(skip)]
        pub(crate) marks: Marks,
    }
}

/// What is known of a group beyond its shape.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Marks {
    /// What computed it, and what keeps it for the backward pass.
    pub made: Option<Operation>,
    pub saved: Option<Operation>,
    pub frozen: bool,
    pub embedding: bool,
    /// It was made inside a framework's own attention.
    pub in_attention: bool,
    /// A model that is not trained replaces it with a longer one in each step.
    pub lengthens: bool,
    pub is_request: bool,
    /// The bytes of it that the user's variables keep.
    pub in_variables: u64,
    /// For logits: the words or classes.
    pub classes: u64,
    /// It stands for groups of several shapes or types.
    pub is_mixed: bool,
}

impl Marks {
    fn note_origin(&mut self, stack: &Stack, grows: bool) {
        let in_model = stack.traits.module_call.is_some();
        self.in_attention |= stack.has(Sign::Attention);
        self.lengthens |=
            stack.grad == Some(false) && (stack.has(Sign::KeyValueCache) || in_model && grows);
    }
}

impl TensorKind {
    /// In the plural.
    pub(crate) fn noun(self) -> &'static str {
        match self {
            Self::Logits => "the logits",
            Self::AttentionScores => "the attention scores",
            Self::WeightCopies => "the casts of its weights",
            Self::FrozenWeights => "the frozen weights",
            Self::KvCache => "the cached keys and values",
        }
    }

    /// Why they take so much.
    pub(crate) fn reason(self) -> &'static str {
        match self {
            Self::Logits => {
                "every position gets a score for every word or class, and the loss copies them"
            }
            Self::AttentionScores => {
                "this attention writes out a score for every pair of positions"
            }
            Self::WeightCopies => {
                "each use of a weight casts it again, and every cast is kept for the backward pass"
            }
            Self::FrozenWeights => {
                "they are kept in float32, though they are not trained and the job computes in 16 bits"
            }
            Self::KvCache => "every layer keeps a key and a value for each token of each sequence",
        }
    }
}

fn spell(dtype: &str, shape: &[u64]) -> String {
    format!("{dtype} {shape:?}").trim_start().into()
}

impl fmt::Display for TensorGroup {
    /// Such as "3 tensors of float32 [2, 2048, 151936]".
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let of = if self.marks.is_mixed { "like" } else { "of" };
        let (tensors, form) = (
            count(self.count as usize, "tensor"),
            spell(&self.dtype, &self.shape),
        );
        write!(f, "{tensors} {of} {form}")
    }
}

impl Request {
    pub(crate) fn of(trace: &Trace, refused: &Refused) -> Option<Self> {
        let (record, tensor) = (&refused.record, refused.record.tensor.as_ref());
        let stack = trace
            .stack(record.site)
            .filter(|_| record.kind == Kind::Tensor);
        let request = Self {
            operator: stack.and_then(|stack| stack.operator()).map(str::to_owned),
            shape: tensor.map(|tensor| tensor.shape.clone()),
            dtype: tensor.and_then(|tensor| tensor.dtype.clone()),
        };
        (request.operator.is_some() || tensor.is_some()).then_some(request)
    }

    /// Such as "matmul asked for float32 [32, 8192, 8192]".
    pub(crate) fn sentence(&self) -> Option<String> {
        let dtype = self.dtype.as_deref().unwrap_or("");
        Some(match (&self.operator, &self.shape) {
            (Some(operator), Some(shape)) => {
                format!("{operator} asked for {}", spell(dtype, shape))
            }
            (Some(operator), None) => format!("{operator} asked for it"),
            (None, shape) => format!("the request was for {}", spell(dtype, shape.as_ref()?)),
        })
    }
}

impl TensorGroup {
    pub(crate) fn bytes_each(&self) -> u64 {
        self.bytes / self.count.max(1)
    }

    /// The refused tensor, if its shape is known.
    pub(super) fn refused(trace: &Trace, refused: &Refused) -> Option<Self> {
        let request = Request::of(trace, refused)?;
        let mut marks = Marks {
            made: request.operator.as_deref().map(Operation::of),
            is_request: true,
            ..Marks::default()
        };
        marks.note_origin(trace.stack(refused.record.site)?, false);
        Some(Self {
            shape: request.shape?,
            dtype: request.dtype?,
            count: 1,
            bytes: refused.tensor_bytes?,
            marks,
            ..Self::default()
        })
    }

    /// A census's groups on one GPU.
    pub(super) fn all(trace: &Trace, record: &trace::Census, gpu: Ordinal) -> Vec<Self> {
        let read = |group: &CensusGroup| Self {
            kind: None,
            shape: group.shape.clone(),
            dtype: group.dtype.clone(),
            count: group.count,
            bytes: group.bytes,
            role: group.role,
            saved_by: group.saved_by.clone(),
            marks: Marks {
                made: group.made_by.as_deref().map(Operation::of),
                saved: group.saved_by.as_deref().map(Operation::of),
                frozen: group.frozen,
                ..Marks::default()
            },
        };
        let mut all = Vec::from_iter(record.groups.iter().map(read));
        let keep_old = record
            .rows
            .iter()
            .filter(|it| it.born.is_some_and(births::is_old));
        let keep_old = foldhash::HashSet::from_iter(keep_old.map(|row| row.site));
        for row in &record.rows {
            let Some(group) = row.group.and_then(|place| all.get_mut(place as usize)) else {
                continue;
            };
            let module = row.module.and_then(|it| record.modules.get(it as usize));
            let mut forwards = module.into_iter().flat_map(|module| &module.forwards);
            group.marks.embedding |= forwards.any(|it| it.file.ends_with(EMBEDDING_FILE));
            let holder = row.holder.and_then(|it| record.holders.get(it as usize));
            let is_variable = |it: &CensusHolder| {
                it.through == Through::Reference
                    && it.state == HolderState::Held
                    && it.package.is_none()
            };
            group.marks.in_variables += row.bytes * u64::from(holder.is_some_and(is_variable));
            if let Some(stack) = trace.stack(row.site) {
                let grows =
                    row.born.is_some_and(births::is_lengthening) && !keep_old.contains(&row.site);
                group.marks.note_origin(stack, grows);
            }
        }
        let here = all.into_iter().zip(&record.groups);
        here.filter(|(_, it)| it.gpu == gpu)
            .map(|it| it.0)
            .collect()
    }

    /// Several groups as one.
    pub(super) fn join<'g>(groups: impl Iterator<Item = &'g Self> + Clone) -> Option<Self> {
        // The refused tensor is often a flat view of the others, whose shape says more.
        let largest = groups
            .clone()
            .max_by_key(|it| (it.bytes, !it.marks.is_request))?;
        let mut joined = Self {
            count: groups
                .clone()
                .fold(0, |sum, it| sum.saturating_add(it.count)),
            bytes: groups
                .clone()
                .fold(0, |sum, it| sum.saturating_add(it.bytes)),
            ..largest.clone()
        };
        joined.marks.in_variables = groups.clone().map(|it| it.marks.in_variables).sum();
        for other in groups {
            joined.marks.is_mixed |= (&other.shape, &other.dtype) != (&joined.shape, &joined.dtype);
            joined.marks.is_request |= other.marks.is_request;
            joined
                .role
                .take_if(|role| Some(*role) != other.role && !other.marks.is_request);
            joined
                .saved_by
                .take_if(|node| Some(&*node) != other.saved_by.as_ref());
        }
        Some(joined)
    }
}
