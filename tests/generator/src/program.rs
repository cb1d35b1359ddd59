//! The stacks of the made-up program: a transformer, trained with PyTorch.

use gpuwatch_trace::Frame;

const TORCH: &str = "/opt/conda/lib/python3.12/site-packages/torch";

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Place {
    /// A file of the user's, a function and a line.
    User(&'static str, &'static str, u32),
    /// The same in PyTorch.
    Torch(&'static str, &'static str, u32),
    /// One of PyTorch's libraries, and a function's number.
    Native(&'static str, u32),
}

use Place::{Native, Torch, User};

impl Place {
    pub fn frame(self) -> Frame {
        let python = |file, function: &str, line| Frame {
            function: Some(function.into()),
            file: Some(file),
            line: Some(line),
            ..Frame::default()
        };
        match self {
            User(file, function, line) => python(format!("/workspace/llm/{file}"), function, line),
            Torch(file, function, line) => python(format!("{TORCH}/{file}"), function, line),
            Native(library, number) => Frame {
                function: (number % 3 != 2).then(|| {
                    format!("_ZN2at4_ops11operator{number:03}4callERKNS_6TensorES4_RKN3c106ScalarE")
                }),
                library: Some(format!("{TORCH}/lib/{library}")),
                offset: Some(0x10_0000 + u64::from(number) * 0x1a30),
                ..Frame::default()
            },
        }
    }
}

/// A stack, innermost first.
pub struct Call {
    pub python: Vec<Place>,
    pub native: Vec<Place>,
}

impl Call {
    /// These frames, called from the program's `main`.
    pub fn of(inner: &[Place]) -> Self {
        let main = [
            User("train.py", "main", 204),
            User("train.py", "<module>", 219),
        ];
        Self {
            python: [inner, &main].concat(),
            native: Vec::new(),
        }
    }

    /// The call as the driver sees it, from `library` by one of several ways through PyTorch.
    pub fn through(mut self, library: &'static str, way: u32) -> Self {
        self.native = (0..3).map(|number| Native(library, number)).collect();
        let operator = (0..12).map(|number| Native("libtorch_cuda.so", way % 8 * 12 + number));
        let dispatch = (0..28).map(|number| Native("libtorch_cpu.so", number));
        self.native.extend(operator.chain(dispatch));
        self
    }
}

/// How many lines of the model allocate tensors.
pub const MODEL_SITES: u32 = 256;
/// The first of them build its weights, which stay. The rest are in its forward pass.
pub const WEIGHT_SITES: u32 = 48;

/// One of the model's lines, 20 to 40 frames deep.
pub fn model_site(number: u32) -> Call {
    const FILES: [&str; 4] = ["attention.py", "mlp.py", "norm.py", "rotary.py"];
    let (file, line) = (FILES[number as usize % 4], 20 + number / 4);
    if number < WEIGHT_SITES {
        return Call::of(&[
            Torch("nn/modules/linear.py", "Linear.__init__", 106),
            User(file, "Layer.__init__", line),
            User("model.py", "Model.__init__", 31),
        ]);
    }
    let mut frames = vec![User(file, "Layer.forward", line)];
    for depth in 0..6 + number % 7 {
        frames.extend([
            Torch("nn/modules/module.py", "Module._call_impl", 1786),
            Torch("nn/modules/module.py", "Module._wrapped_call_impl", 1775),
            User("model.py", "Block.forward", 60 + depth * 9),
        ]);
    }
    frames.push(User("train.py", "train_step", 120));
    Call::of(&frames)
}

pub fn set_device() -> Call {
    let torch = Torch("cuda/__init__.py", "set_device", 567);
    Call::of(&[torch, User("train.py", "set_up", 28)]).through("libc10_cuda.so", 0)
}

pub fn all_reduce() -> Call {
    let torch = Torch("distributed/distributed_c10d.py", "all_reduce", 2935);
    Call::of(&[torch, User("train.py", "set_up", 33)]).through("libnccl.so.2", 1)
}

pub fn load_checkpoint() -> Call {
    Call::of(&[
        Torch("storage.py", "_StorageBase.to", 291),
        Torch("serialization.py", "default_restore_location", 698),
        Torch("serialization.py", "load", 1530),
        User("train.py", "resume", 41),
    ])
}

pub fn memory_query() -> Call {
    let torch = Torch("cuda/memory.py", "mem_get_info", 838);
    Call::of(&[torch, User("monitor.py", "log_memory", 17)])
}

pub fn kept_loss() -> Call {
    Call::of(&[User("train.py", "train_step", 131)])
}
