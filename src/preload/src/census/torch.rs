//! PyTorch's objects, read through its C++ classes so that no subclass has a say.
//!
//! Nothing here may make a tensor that nothing else refers to: freeing one lets go of the GIL.

use std::cell::RefCell;
use std::rc::Rc;

use super::python::{Class, Object, Owned, Pause, call};
use crate::elf::{Scope, Symbol};
use crate::hash::Map;

/// Attributes and methods of `TensorBase`.
struct Members<'p> {
    grad: Object<'p>,
    grad_fn: Object<'p>,
    requires_grad: Object<'p>,
    nbytes: Object<'p>,
    dtype: Object<'p>,
    shape: Object<'p>,
    base: Option<Object<'p>>,
    version: Option<Object<'p>>,
    dispatches: Option<Object<'p>>,
    is_cuda: Option<Object<'p>>,
    use_count: Option<Object<'p>>,
    is_contiguous: Option<Object<'p>>,
}

/// How to read what an autograd node has saved, without the unpack hook that could compute it again.
#[derive(Clone, Copy)]
enum Saved<'p> {
    /// From 2.10: the getter of `SavedTensor.data`.
    Data(Object<'p>),
    /// Before: the function that gives Python's side of a `TensorImpl`, and the one that is no tensor.
    Pointer { wrap: Object<'p>, undefined: usize },
}

#[derive(Default)]
struct NodeGetters<'p> {
    /// Each with whether it is the node's own result.
    saved: Vec<(Object<'p>, bool)>,
    edges: Option<Object<'p>>,
    leaf: Option<Object<'p>>,
    age: Option<Object<'p>>,
}

/// A tensor's storage: where it starts, and the tensor's own bytes in it, if those can be asked.
#[derive(Clone, Copy)]
pub struct Extent<'p> {
    pub tensor: Object<'p>,
    pub address: u64,
    pub bytes: Option<u64>,
}

pub struct Torch<'p> {
    pause: &'p Pause,
    pub tensor: Class<'p>,
    pub storage: Class<'p>,
    pub parameter: Class<'p>,
    pub module: Class<'p>,
    pub optimizer: Class<'p>,
    pub folder: &'p str,
    pub single: Object<'p>,
    pub halves: [Object<'p>; 2],
    members: Members<'p>,
    /// Unlike `data_ptr`, this never copies a tensor that is shared until it is written.
    data_address: Object<'p>,
    /// `_storage_address` and `_storage_Use_Count`.
    storage_counters: Option<(Object<'p>, Object<'p>)>,
    saved_class: Class<'p>,
    saved: Option<Saved<'p>>,
    nodes: RefCell<Map<Class<'p>, Rc<NodeGetters<'p>>>>,
}

fn number(value: Option<Owned>) -> Option<u64> {
    value?.get().number()
}

/// # Safety
/// `object` must be the address of a C++ object of at least `place + 1` words.
unsafe fn field(object: u64, place: usize) -> u64 {
    // SAFETY: the caller vouches for it.
    unsafe { (object as *const u64).add(place).read_volatile() }
}

impl<'p> Torch<'p> {
    /// `None` if this PyTorch lacks something that the census needs.
    pub fn find(pause: &'p Pause) -> Option<Self> {
        static UNDEFINED: Symbol = Symbol::new(
            c"_ZN3c1019UndefinedTensorImpl10_singletonE",
            Scope::Optional,
        );
        const ALL_DISABLED: u8 = 2;
        // SAFETY: the mangled name spells the signature. It sets a thread-local of this thread's,
        // so that no `__torch_function__` is called.
        unsafe {
            call!(c"_ZN2at4impl22PythonTorchFunctionTLS18set_disabled_stateENS0_26TorchFunctionDisabledStateE"(
                ALL_DISABLED.into() => u32
            ) -> ())?
        };
        let class = |module, name| pause.global(module, name)?.as_class();
        let function = |name| {
            pause
                .global("torch._C", name)
                .filter(|it| it.is_native_function())
        };
        let (tensor, saved_class) = (
            class("torch._C", "TensorBase")?,
            class("torch._C._autograd", "SavedTensor")?,
        );
        let member = |name| tensor.dict()?.item(name);
        let by_pointer = || {
            Some(Saved::Pointer {
                wrap: function("_wrap_tensor_impl")?,
                undefined: UNDEFINED.address()?,
            })
        };
        let by_property = saved_class.lookup("data").and_then(|it| it.slot("fget"));
        Some(Self {
            pause,
            tensor,
            storage: class("torch._C", "StorageBase")?,
            parameter: class("torch.nn.parameter", "Parameter")?,
            module: class("torch.nn.modules.module", "Module")?,
            optimizer: class("torch.optim.optimizer", "Optimizer")?,
            folder: pause
                .global("torch", "__file__")?
                .text()?
                .trim_end_matches("__init__.py"),
            single: pause.global("torch", "float32")?,
            halves: [
                pause.global("torch", "float16")?,
                pause.global("torch", "bfloat16")?,
            ],
            members: Members {
                grad: member("grad")?,
                grad_fn: member("grad_fn")?,
                requires_grad: member("requires_grad")?,
                nbytes: member("nbytes")?,
                dtype: member("dtype")?,
                shape: member("shape")?,
                base: member("_base"),
                version: member("_version"),
                dispatches: member("_python_dispatch"),
                is_cuda: member("is_cuda"),
                use_count: member("_use_count"),
                is_contiguous: member("is_contiguous"),
            },
            data_address: function("_data_address")?,
            storage_counters: function("_storage_address").zip(function("_storage_Use_Count")),
            saved_class,
            saved: by_property.map(Saved::Data).or_else(by_pointer),
            nodes: RefCell::default(),
        })
    }

    pub fn reads_graphs(&self) -> bool {
        self.saved.is_some()
    }

    /// From 2.10, a tensor or a storage that other C++ shares holds a reference to its Python object.
    pub fn keeps_python_objects(&self) -> bool {
        matches!(self.saved, Some(Saved::Data(_)))
    }

    pub fn is_tensor(&self, object: Object<'p>) -> bool {
        object.class().derives_from(self.tensor)
    }

    pub fn is_module(&self, object: Object<'p>) -> bool {
        object.class().derives_from(self.module)
    }

    pub fn is_parameter(&self, object: Object<'p>) -> bool {
        object.class().derives_from(self.parameter)
    }

    fn object(&self, getter: Option<Object<'p>>, of: Object) -> Option<Object<'p>> {
        self.pause.keep(getter?.get_from(of)?)
    }

    /// Whether Python answers for it, even about its sizes.
    fn dispatches(&self, tensor: Object) -> bool {
        self.members
            .dispatches
            .and_then(|it| number(it.get_from(tensor)))
            == Some(1)
    }

    /// A `DTensor` and its like have none of their own, but other tensors inside them.
    pub fn extents(&self, tensor: Object<'p>) -> Vec<Extent<'p>> {
        self.extents_within(tensor, 2)
    }

    fn extents_within(&self, tensor: Object<'p>, depth: u32) -> Vec<Extent<'p>> {
        let dispatches = self.dispatches(tensor);
        let is_cuda = self.members.is_cuda.filter(|_| !dispatches);
        // This costs a fifth of asking for the address, and a data set can have millions.
        if is_cuda.and_then(|it| number(it.get_from(tensor))) == Some(0) {
            return Vec::new();
        }
        if let Some(address @ 1..) = number(self.data_address.call(tensor)) {
            let bytes = (!dispatches).then(|| number(self.members.nbytes.get_from(tensor)));
            return vec![Extent {
                tensor,
                address,
                bytes: bytes.flatten(),
            }];
        }
        if depth == 0 || !dispatches {
            return Vec::new();
        }
        let fields = tensor.own_dict().into_iter().flat_map(Object::named_items);
        let inner = fields
            .chain(tensor.slots())
            .filter(|field| self.is_tensor(field.1));
        inner
            .flat_map(|field| self.extents_within(field.1, depth - 1))
            .collect()
    }

    /// `None` for a nested tensor. For a wrapper, that of the first tensor inside it.
    pub fn shape(&self, tensor: Object<'p>) -> Option<Vec<u64>> {
        let plain = match self.dispatches(tensor) {
            true => {
                self.extents(tensor)
                    .into_iter()
                    .find(|it| it.bytes.is_some())?
                    .tensor
            }
            false => tensor,
        };
        let sizes = self.members.shape.get_from(plain)?;
        sizes.get().elements().map(Object::number).collect()
    }

    pub fn dtype(&self, tensor: Object) -> Option<Object<'p>> {
        self.object(Some(self.members.dtype), tensor)
    }

    pub fn requires_grad(&self, tensor: Object) -> bool {
        number(self.members.requires_grad.get_from(tensor)) == Some(1)
    }

    /// The tensor that it is a view of.
    pub fn base(&self, tensor: Object) -> Option<Object<'p>> {
        self.object(self.members.base, tensor)
    }

    pub fn is_contiguous(&self, tensor: Object) -> bool {
        let method = self
            .members
            .is_contiguous
            .filter(|_| !self.dispatches(tensor));
        method.and_then(|it| number(it.call(tensor))) != Some(0)
    }

    /// The node that computed it, and its gradient if it is a leaf.
    pub fn autograd(&self, tensor: Object<'p>) -> (Option<Object<'p>>, Option<Object<'p>>) {
        let node_of = |tensor| self.object(Some(self.members.grad_fn), tensor);
        let is_tracked = self.requires_grad(tensor);
        let base = is_tracked.then(|| self.base(tensor)).flatten();
        // Asking a view whose data has been written makes PyTorch build its node again.
        let is_written = || {
            self.members
                .version
                .and_then(|it| number(it.get_from(tensor)))
                != Some(0)
        };
        if let Some(base) = base.filter(|_| is_written()) {
            return (node_of(base), None);
        }
        match is_tracked.then(|| node_of(tensor)).flatten() {
            // Asking any other tensor for its gradient prints a warning.
            None => (
                base.and_then(node_of),
                self.object(Some(self.members.grad), tensor),
            ),
            node => (node, None),
        }
    }

    /// How many references C++ has to it, that of its Python object included.
    pub fn use_count(&self, tensor: Object) -> Option<u64> {
        number(self.members.use_count?.call(tensor))
    }

    /// How many tensors and other C++ objects share its storage.
    pub fn storage_use_count(&self, tensor: Object) -> Option<u64> {
        const HAS_PYTHON_OBJECT: u32 = 63;
        let (address, count) = self.storage_counters?;
        let storage = number(address.call(tensor)).filter(|&storage| storage != 0)?;
        // SAFETY: a `StorageImpl` begins with its virtual table, and then its counts and that flag.
        let has_python_object = unsafe { field(storage, 1) } >> HAS_PYTHON_OBJECT;
        number(count.call_with_number(storage))?.checked_sub(has_python_object)
    }

    /// Where a storage's data starts. Its `data_ptr` would copy data that is shared until written.
    pub fn storage_address(&self, storage: Object) -> Option<u64> {
        let inner =
            number(self.storage.lookup("_cdata")?.get_from(storage)).filter(|&it| it != 0)?;
        // SAFETY: in a `StorageImpl`, the pointer follows the virtual table and the counts.
        Some(unsafe { field(inner, 2) })
    }

    fn getters(&self, node: Object<'p>) -> Rc<NodeGetters<'p>> {
        let find = || {
            let mut found = NodeGetters::default();
            let tables = node.class().ancestors().filter_map(Class::dict);
            for (name, member) in tables.flat_map(Object::named_items) {
                match (name, name.strip_prefix("_raw_saved_")) {
                    ("_sequence_nr", _) if member.is_native_function() => found.age = Some(member),
                    _ if !member.is_exactly(c"getset_descriptor") => {}
                    ("next_functions", _) => found.edges = Some(member),
                    ("variable", _) => found.leaf = Some(member),
                    (_, Some(what)) => found.saved.push((member, what.starts_with("result"))),
                    _ => {}
                }
            }
            Rc::new(found)
        };
        self.nodes
            .borrow_mut()
            .entry(node.class())
            .or_insert_with(find)
            .clone()
    }

    /// Lower for a node that was made earlier on its thread.
    pub fn age(&self, node: Object<'p>) -> u64 {
        self.getters(node)
            .age
            .and_then(|it| number(it.call(node)))
            .unwrap_or(0)
    }

    /// The nodes before a node.
    pub fn edges(&self, node: Object<'p>) -> Vec<Object<'p>> {
        let edges = self.getters(node).edges.and_then(|it| it.get_from(node));
        let pairs = edges.iter().flat_map(|edges| edges.get().elements());
        pairs
            .filter_map(|pair| self.pause.hold(pair.elements().next()?))
            .collect()
    }

    /// The leaf into which a node accumulates.
    pub fn leaf(&self, node: Object<'p>) -> Option<Object<'p>> {
        self.object(self.getters(node).leaf, node)
    }

    /// What a node keeps for its backward pass, each with whether it is the node's own result.
    /// Under a pack hook it is whatever the hook returned.
    pub fn saved(&self, node: Object<'p>) -> Vec<(Object<'p>, bool)> {
        let mut found = Vec::new();
        for &(getter, is_result) in &self.getters(node).saved {
            // There is nothing once a backward pass has freed it.
            let Some(value) = getter.get_from(node) else {
                continue;
            };
            let all = value.get().elements().chain([value.get()]);
            let own = all.filter(|it| it.class() == self.saved_class);
            found.extend(own.filter_map(|it| Some((self.unpack(it)?, is_result))));
        }
        found
    }

    fn unpack(&self, saved: Object) -> Option<Object<'p>> {
        self.pause.keep(match self.saved? {
            Saved::Data(getter) => getter.call(saved)?,
            Saved::Pointer { wrap, undefined } => {
                // SAFETY: pybind11's object begins with the address of its `SavedVariable`, which
                // begins with that of its `TensorImpl`.
                let tensor = unsafe { field(field(saved.body() as u64, 0), 0) };
                wrap.call_with_pointer(Some(tensor as usize).filter(|&it| it != undefined)?)?
            }
        })
    }
}
