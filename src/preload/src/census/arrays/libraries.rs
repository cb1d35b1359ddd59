//! Reads the arrays of JAX and CuPy, through functions of theirs that are written in C++ or Cython.
//! None of those waits for a GPU or lets go of the GIL, and one that the job has replaced is not called.

use gpuwatch_trace::Ordinal;

use crate::census::python::{Class, Object, Owned, Pause};

const MOST_DIMENSIONS: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Host,
    /// JAX does not say which without running its Python.
    Gpu(Option<Ordinal>),
}

pub struct Array {
    /// Equal for arrays that view the same memory.
    pub memory: usize,
    pub place: Place,
    pub bytes: u64,
    pub shape: Vec<u64>,
    pub dtype: String,
}

struct Jax<'p> {
    class: Class<'p>,
    is_deleted: Object<'p>,
    platform: Object<'p>,
    aval: Object<'p>,
}

pub struct Libraries<'p> {
    jax: Option<Jax<'p>>,
    cupy: Option<Class<'p>>,
}

/// An attribute that the object's class computes in C.
fn attribute<'p>(object: Object<'p>, name: &str) -> Option<Owned<'p>> {
    object.class().lookup(name)?.get_from(object)
}

fn number(object: Object, name: &str) -> Option<u64> {
    attribute(object, name)?.get().number()
}

fn lengths(shape: Object) -> Option<Vec<u64>> {
    let lengths = shape.elements().take(MOST_DIMENSIONS);
    lengths.map(Object::number).collect()
}

/// The name of a NumPy `dtype`. Its `name` is computed in Python.
fn name_of(dtype: Object) -> Option<String> {
    Some(attribute(dtype, "type")?.get().as_class()?.name().into())
}

impl<'p> Jax<'p> {
    fn find(pause: &'p Pause) -> Option<Self> {
        let class = pause.global("jax._src.array", "ArrayImpl")?.as_class()?;
        Some(Self {
            class,
            is_deleted: class.lookup("is_deleted")?,
            platform: class.lookup("platform")?,
            aval: class.lookup("aval")?.slot("fget")?,
        })
    }

    fn read(&self, array: Object<'p>) -> Option<Array> {
        // One that was donated has no memory, and `platform` would crash on it.
        if self.is_deleted.call(array)?.get().number()? != 0 {
            return None;
        }
        let is_on_host = self.platform.call(array)?.get().text()? == "cpu";
        let aval = self.aval.call(array)?;
        let (shape, dtype) = (aval.get().slot("shape")?, aval.get().slot("dtype")?);
        let (shape, element) = (lengths(shape)?, number(dtype, "itemsize")?);
        Some(Array {
            memory: array.address(),
            place: if is_on_host {
                Place::Host
            } else {
                Place::Gpu(None)
            },
            bytes: shape
                .iter()
                .try_fold(element, |all, &it| all.checked_mul(it))?,
            dtype: name_of(dtype)?,
            shape,
        })
    }
}

/// A view counts as the array that it views.
fn read_cupy(array: Object) -> Option<Array> {
    let base = attribute(array, "base");
    let array = base.as_ref().map_or(array, Owned::get);
    let pointer = attribute(array, "data")?;
    let memory = attribute(pointer.get(), "mem")?;
    Some(Array {
        memory: number(memory.get(), "ptr")?.try_into().ok()?,
        place: Place::Gpu(number(pointer.get(), "device_id").and_then(|it| it.try_into().ok())),
        bytes: number(memory.get(), "size")?,
        shape: lengths(attribute(array, "shape")?.get())?,
        dtype: name_of(attribute(array, "dtype")?.get())?,
    })
}

impl<'p> Libraries<'p> {
    /// `None` if the job has imported neither.
    pub fn find(pause: &'p Pause) -> Option<Self> {
        let jax = Jax::find(pause);
        let cupy = pause.global("cupy", "ndarray").and_then(Object::as_class);
        (jax.is_some() || cupy.is_some()).then_some(Self { jax, cupy })
    }

    pub fn is_array(&self, class: Class<'p>) -> bool {
        self.jax.as_ref().is_some_and(|jax| class == jax.class)
            || self.cupy.is_some_and(|cupy| class.derives_from(cupy))
    }

    /// For an object that [`Self::is_array`]. `None` if it has no memory.
    pub fn read(&self, array: Object<'p>) -> Option<Array> {
        let found = match &self.jax {
            Some(jax) if array.class() == jax.class => jax.read(array),
            _ => read_cupy(array),
        };
        found.filter(|array| array.bytes > 0)
    }
}
