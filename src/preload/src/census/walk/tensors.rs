//! Claims the blocks of the tensors that the walk finds, and follows their autograd graphs.

use gpuwatch_trace::{TensorRole, Through};

use super::Walk;
use crate::census::blocks::{BlockId, Claim};
use crate::census::holders::{HolderId, Step};
use crate::census::python::{Class, Object, Set};
use crate::census::torch::Extent;

/// Autocast runs the operators with these words in their names in float32.
const KEEP_PRECISION: [&str; 8] = [
    "Softmax",
    "LayerNorm",
    "GroupNorm",
    "Loss",
    "Pow",
    "Exp",
    "Log",
    "Rsqrt",
];
/// Those whose operators cast their inputs under autocast. Any other takes what it is given.
const CAST_INPUTS: [&str; 4] = ["MmBack", "mmBack", "Convolution", "Attention"];
/// The nodes of operators that give another view of the same block.
const VIEWS: [&str; 13] = [
    "View",
    "UnsafeView",
    "ReshapeAlias",
    "T",
    "Transpose",
    "Permute",
    "Expand",
    "Squeeze",
    "Unsqueeze",
    "Alias",
    "Slice",
    "Select",
    "AsStrided",
];
/// A hook or a custom function may have packed a tensor in a container of up to this size.
const MOST_PACKED: usize = 16;

#[derive(Default)]
pub struct Graphs<'p> {
    /// The last node of each that is still to be followed.
    waiting: Vec<(Object<'p>, HolderId)>,
    pub seen: Set<Object<'p>>,
}

impl<'p> Walk<'p> {
    /// Those of a tensor's extents that are on a GPU, with their blocks.
    pub fn blocks_of(&self, tensor: Object<'p>) -> Vec<(BlockId, Extent<'p>)> {
        let extents = self.scene.torch.extents(tensor).into_iter();
        extents
            .filter_map(|it| Some((self.blocks.at(it.address)?, it)))
            .collect()
    }

    pub fn autograd(&self, tensor: Object<'p>) -> (Option<Object<'p>>, Option<Object<'p>>) {
        match self.scene.reads_autograd {
            true => self.scene.torch.autograd(tensor),
            false => (None, None),
        }
    }

    pub fn holder_for(&mut self, block: BlockId, holder: HolderId) -> HolderId {
        match self.blocks[block].shared {
            true => self.names.holders.not_stale(holder),
            false => holder,
        }
    }

    /// The node that computed a block, past those that only view it.
    fn maker(&self, node: Object<'p>) -> Option<Class<'p>> {
        let is_view = |node: &Object| {
            let operator = node.class().name().split_once("Backward");
            operator.is_some_and(|parts| VIEWS.contains(&parts.0))
        };
        let before = |node: &Object<'p>| self.scene.torch.edges(*node).first().copied();
        let mut chain =
            std::iter::successors(Some(node), |node| is_view(node).then(|| before(node))?);
        let maker = chain.find(|node| !is_view(node))?;
        self.scene
            .torch
            .leaf(maker)
            .is_none()
            .then(|| maker.class())
    }

    /// Notes the shape and the type of the tensor that fills a block.
    fn describe(&mut self, block: BlockId, extent: Extent<'p>) {
        let torch = self.scene.torch;
        if self.blocks[block].like.form.is_some() {
            return;
        }
        let fills = |it: &Extent| {
            it.bytes
                .is_some_and(|bytes| self.blocks[block].is_filled_by(bytes))
        };
        let is_whole = fills(&extent) && torch.is_contiguous(extent.tensor);
        let base = (!is_whole).then(|| torch.base(extent.tensor)).flatten();
        let mut choices = base
            .into_iter()
            .flat_map(|base| torch.extents(base))
            .chain([extent]);
        let whole = choices.find(fills).map(|it| it.tensor);
        if let Some(form) = whole.and_then(|it| torch.shape(it).zip(torch.dtype(it))) {
            self.blocks.describe(block, form);
        }
    }

    /// Claims a tensor's own blocks, and returns its bytes in them.
    pub fn claim(
        &mut self,
        blocks: &[(BlockId, Extent<'p>)],
        holder: HolderId,
        role: Option<TensorRole>,
        module: Option<u32>,
    ) -> u64 {
        use TensorRole::{Gradients, Optimizer, Weights};
        let mut total = 0;
        for &(block, extent) in blocks {
            let bytes = extent.bytes.unwrap_or(self.blocks[block].live.bytes);
            let holder = self.holder_for(block, holder);
            let claim = Claim {
                holder: Some(holder),
                role,
                module,
            };
            if matches!(role, Some(Weights | Gradients | Optimizer)) {
                self.blocks.claim(block, claim);
                self.blocks[block].note_use(bytes);
            } else {
                let is_plain = self.names.holders[holder].is_plain();
                self.blocks.claim_view(block, bytes, claim, is_plain);
            }
            self.describe(block, extent);
            total += bytes;
        }
        total
    }

    /// A tensor that is no part of a model. Most are on the host, and need no name.
    pub fn loose_tensor(&mut self, tensor: Object<'p>) {
        let blocks = self.blocks_of(tensor);
        let leads_on =
            || self.scene.torch.requires_grad(tensor) && self.autograd(tensor) != (None, None);
        if !blocks.is_empty() || leads_on() {
            let holder = self.names.holder(tensor);
            self.mark_direct(holder);
            self.tensor_in(tensor, &blocks, holder, None, None);
        }
    }

    /// Notes that an expression gives a tensor itself.
    pub fn mark_direct(&mut self, holder: HolderId) {
        let holders = &mut self.names.holders;
        let (graph, direct) = (
            holders.through(holder, Through::Graph),
            !holders[holder].closed,
        );
        (holders[holder].direct, holders[graph].direct) = (direct, direct);
    }

    /// Claims a tensor, its gradient and its graph. Returns its own bytes on a GPU.
    pub fn tensor(
        &mut self,
        tensor: Object<'p>,
        holder: HolderId,
        role: Option<TensorRole>,
        module: Option<u32>,
    ) -> u64 {
        self.tensor_in(tensor, &self.blocks_of(tensor), holder, role, module)
    }

    fn tensor_in(
        &mut self,
        tensor: Object<'p>,
        blocks: &[(BlockId, Extent<'p>)],
        holder: HolderId,
        role: Option<TensorRole>,
        module: Option<u32>,
    ) -> u64 {
        let (torch, (node, gradient)) = (self.scene.torch, self.autograd(tensor));
        self.is_single(tensor);
        let role = role
            .or(torch.is_parameter(tensor).then_some(TensorRole::Weights))
            .or(node.map(|_| TensorRole::Activations));
        if let Some(node) = node {
            let graph = self.names.holders.through(holder, Through::Graph);
            self.names.holders[graph].scalar |= torch.shape(tensor).is_some_and(|it| it.is_empty());
            self.graphs.waiting.push((node, graph));
        }
        if let Some(gradient) = gradient {
            self.claim(
                &self.blocks_of(gradient),
                holder,
                Some(TensorRole::Gradients),
                module,
            );
            // As after `backward(create_graph=True)`.
            if let (Some(node), _) = self.autograd(gradient) {
                let holders = &mut self.names.holders;
                let any = module.map(|_| holders.then(holder, Some(Step::AnyAttribute), None));
                let own = holders.then(any.unwrap_or(holder), Some(Step::Attribute("grad")), None);
                self.graphs
                    .waiting
                    .push((node, holders.through(own, Through::Graph)));
            }
        }
        let made_by = node.and_then(|node| self.maker(node));
        let frozen = role == Some(TensorRole::Weights) && !torch.requires_grad(tensor);
        for &(block, _) in blocks {
            let like = &mut self.blocks[block].like;
            (like.made_by, like.frozen) = (like.made_by.or(made_by), like.frozen || frozen);
        }
        self.claim(blocks, holder, role, module)
    }

    /// Says whether it is in float32, and notes if it has 16-bit floats.
    pub fn is_single(&mut self, tensor: Object<'p>) -> bool {
        let (torch, dtype) = (self.scene.torch, self.scene.torch.dtype(tensor));
        self.findings.has_halves |= dtype.is_some_and(|dtype| torch.halves.contains(&dtype));
        dtype == Some(torch.single)
    }

    /// The oldest graph goes first: a state that is carried on is older than what it yields.
    pub fn follow_graphs(&mut self) {
        while !self.graphs.waiting.is_empty() && self.scene.budget.has_time() {
            let mut graphs = std::mem::take(&mut self.graphs.waiting);
            graphs.sort_by_cached_key(|graph| self.scene.torch.age(graph.0));
            for (node, holder) in graphs {
                self.follow(node, holder);
            }
        }
    }

    /// The tensors that a node keeps, each with whether it is the node's own result.
    pub fn kept_by(&self, node: Object<'p>) -> Vec<(Object<'p>, bool)> {
        let torch = self.scene.torch;
        let attributes = node.own_dict().into_iter().flat_map(Object::items);
        let all = torch
            .saved(node)
            .into_iter()
            .chain(attributes.map(|item| (item.1, false)));
        let unpack = |(kept, is_result): (Object<'p>, bool)| {
            let inner = if torch.is_tensor(kept) {
                vec![kept]
            } else {
                kept.referents(MOST_PACKED).0
            };
            inner
                .into_iter()
                .filter(|&it| torch.is_tensor(it))
                .map(move |it| (it, is_result))
        };
        all.flat_map(unpack).collect()
    }

    fn follow(&mut self, last: Object<'p>, holder: HolderId) {
        let (torch, budget) = (self.scene.torch, self.scene.budget);
        let (mut nodes, mut saved) = (vec![last], Vec::new());
        while let Some(node) = nodes.pop().filter(|_| budget.has_time()) {
            if budget.require(self.graphs.seen.try_reserve(1).is_ok())
                && self.graphs.seen.insert(node, ()).is_none()
            {
                saved.extend(self.kept_by(node).into_iter().map(|kept| (node, kept)));
                nodes.extend(torch.edges(node));
                if let Some(leaf) = torch.leaf(node) {
                    self.tensor(leaf, holder, None, None);
                }
            }
        }
        // The leaves have gone first, so a weight that is saved still counts as a weight.
        for (node, (tensor, is_result)) in saved.into_iter().take_while(|_| budget.has_a_moment()) {
            self.saved_tensor(tensor, node, is_result, holder);
        }
    }

    fn saved_tensor(
        &mut self,
        tensor: Object<'p>,
        node: Object<'p>,
        is_result: bool,
        holder: HolderId,
    ) {
        let (is_single, saver) = (self.is_single(tensor), node.class());
        for (id, extent) in self.blocks_of(tensor) {
            if self.blocks[id].claim.is_none() {
                let (holder, role) = (
                    Some(self.holder_for(id, holder)),
                    Some(TensorRole::Activations),
                );
                self.blocks.claim(
                    id,
                    Claim {
                        holder,
                        role,
                        module: None,
                    },
                );
            }
            let role = self.blocks[id].claim.and_then(|claim| claim.role);
            if !matches!(role, None | Some(TensorRole::Activations)) {
                continue;
            }
            self.describe(id, extent);
            let made_by = self.blocks[id].like.made_by.or_else(|| match is_result {
                true => Some(saver),
                false => self.maker(self.autograd(tensor).0?),
            });
            let block = &mut self.blocks[id];
            (block.like.saved_by, block.like.made_by) =
                (block.like.saved_by.or(Some(saver)), made_by);
            if is_single {
                let is =
                    |node: Class, words: &[&str]| words.iter().any(|it| node.name().contains(it));
                let comes_single = made_by.is_some_and(|maker| is(maker, &KEEP_PRECISION));
                let halves =
                    is(saver, &CAST_INPUTS) || !is(saver, &KEEP_PRECISION) && !comes_single;
                block.halvable = Some(halves && block.halvable != Some(false));
            }
        }
    }
}
