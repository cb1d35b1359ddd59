//! What to change about a holder, in the user's own names.

use gpuwatch_trace::{CodeLine, HolderState, Through};

use super::code::source;
use super::{Advice, rewrite};
use crate::NamedHolder;
use crate::frameworks::{holders, pytorch};
use crate::words::{bytes, count, file_name, some_of};

/// A holder in a sentence, such as "`total`" or "the exception being handled".
pub(crate) fn phrase(holder: &NamedHolder) -> String {
    let (name, record) = (&holder.name, &holder.record);
    match (holder.through, record.state) {
        (_, HolderState::Handled) => format!("the exception being handled (`{name}`)"),
        (Through::Exception, HolderState::History) => {
            format!("the last error's traceback (`{name}`)")
        }
        (Through::Exception, _) => format!("the exception in `{name}`"),
        (Through::Cycle, _) => {
            let classes = Vec::from_iter(record.cycle.iter().map(|class| format!("`{class}`")));
            format!("a cycle of {}", some_of(&classes, 4))
        }
        (_, HolderState::Cache) => format!("the cache of `{name}`"),
        (_, HolderState::Orphaned) => format!("the optimizer `{}`", holder.path.owner()),
        _ if holder.path.is_in_comprehension() => "a comprehension's result".into(),
        _ => match &holder.function {
            Some(function) => format!("`{name}` in {function}()"),
            None => format!("`{name}`"),
        },
    }
}

/// For memory that the job has finished with.
pub(crate) fn stale(holder: &NamedHolder) -> Advice {
    let (name, record) = (&holder.name, &holder.record);
    match (holder.through, record.state) {
        (_, HolderState::Handled) => Advice::new(
            "inside an except block, the traceback keeps every tensor of the attempt that failed",
            "only set a flag in the except block, and try again after it",
            None,
        ),
        (Through::Exception, HolderState::History) => Advice::new(
            "the shell keeps the last error for its debugger, with every variable of the frames that failed",
            "clear those frames before going on",
            Some("import gc, sys, traceback; traceback.clear_frames(sys.last_traceback); gc.collect()".into()),
        ),
        (Through::Exception, _) => Advice::new(
            "an exception's traceback keeps every variable of the frames that it passed through",
            format!("keep only the message in {name}, or first give its __traceback__ to traceback.clear_frames"),
            None,
        ),
        (Through::Cycle, _) if record.cycle.iter().any(|class| class.ends_with(pytorch::CONTEXT)) => Advice::new(
            "an autograd Function keeps its result on ctx, and that result refers to ctx in turn",
            "in that Function's forward, save tensors with this call, and read them from ctx.saved_tensors",
            Some("ctx.save_for_backward(...)".into()),
        ),
        (Through::Cycle, _) => Advice::new(
            "nothing refers to these objects but each other, and Python's collector, which does not count GPU memory, has not run",
            match record.link.as_ref().filter(|link| !link.starts_with('_')) {
                Some(link) => format!("set each {name}'s .{link} to None when it is finished with, or collect before allocating again"),
                None => "collect before allocating again".into(),
            },
            Some("import gc; gc.collect()".into()),
        ),
        (_, HolderState::History) => Advice::new(
            "IPython keeps the value of every cell that ends in an expression, and del does not reach it",
            "clear that history, and end such cells with a semicolon",
            Some("%reset -f out\nget_ipython().user_ns_hidden.update(_=None, __=None, ___=None)".into()),
        ),
        (_, HolderState::Orphaned) => Advice::new(
            "its model is gone, but an optimizer keeps the weights, their gradients and its own state",
            "let go of it with its model, and of any scheduler that was given it",
            Some(format!("{} = None; import gc; gc.collect()", holder.path.owner())),
        ),
        _ => {
            let variable = holder.path.variable();
            Advice::new(
                format!("{variable} keeps its old value until this line has computed the new one"),
                "let go of it just before this line",
                Some(format!("{variable} = None")),
            )
        }
    }
}

/// The line that stores into a holder, with a call added to the value that it stores.
fn store_with(holder: &NamedHolder, update: &str, append: &str) -> Option<String> {
    let line = source(holder.site.as_ref()).filter(|_| holder.record.direct)?;
    let store = rewrite::Store::read(line, &holder.name)?;
    let (name, subscripts) = holder.path.ending();
    // A graph is also joined by writing into a part of the tensor.
    let is_in_place = holder.through == Through::Graph && !store.appends && subscripts == 0;
    // If the holder lies any deeper, the value is a container or an object, and not the tensor.
    let is_the_tensor = store.target == name && (store.depth == subscripts || is_in_place);
    let call = if store.appends { append } else { update };
    store
        .with_call(call)
        .filter(|_| is_the_tensor && !call.is_empty())
}

/// For graphs that a later line trains on. To detach them would end the training.
fn awaits_backward(holder: &NamedHolder, backward: &CodeLine) -> Advice {
    let (container, file) = (holder.path.container(), file_name(&backward.file));
    let why = format!(
        "{container} keeps every pass's graph for the backward call at {file}:{}",
        backward.line
    );
    let fix = match holder.path.is_many() {
        true => format!("call backward after fewer passes, and empty {container} each time"),
        false => "call zero_grad before the loop, and backward on each pass's own loss in it: \
                  the gradients add up to the same"
            .into(),
    };
    Advice::new(why, fix, None)
}

/// For memory that a holder gains step after step.
pub(crate) fn growing(holder: &NamedHolder) -> Advice {
    let (name, record) = (&holder.name, &holder.record);
    let container = holder.path.container();
    if let Some(function) = record.package.as_ref().filter(|_| record.stores.is_empty()) {
        return match holders::store(record) {
            Some(store) => Advice::new(store.why, store.fix, Some(store.code.into())),
            None => Advice::new(
                format!(
                    "{container} is a variable in {}, and gains memory at each step",
                    file_name(&function.file)
                ),
                "hand that code detached tensors on the CPU, or look for its setting that keeps less",
                None,
            ),
        };
    }
    if let Some(backward) = &record.backward {
        return awaits_backward(holder, backward);
    }
    match (holder.through, record.state) {
        (Through::Graph, _) if holder.path.ends_with(pytorch::GRADIENT) => Advice::new(
            "backward(create_graph=True) leaves a graph in each gradient, and adds to it at each step",
            "take the gradients with torch.autograd.grad, or drop them after each step",
            Some(format!(
                "{}.zero_grad(set_to_none=True)",
                holder.path.variable()
            )),
        ),
        _ if holder.path.passes(&pytorch::HOOK_TABLES)
            && holder.path.passes(&["__self__", "__closure__"]) =>
        {
            Advice::new(
                "a hook is still registered and goes on collecting, though only the module refers to its owner",
                "remove the hook when its owner is finished with, by remove() on the handle that registering it gave",
                None,
            )
        }
        _ if holder.path.is_in_comprehension() && holder.through == Through::Graph => Advice::new(
            "a tensor that needs gradients keeps its whole graph, and the comprehension keeps every one",
            "if no backward pass is meant, turn gradients off around it",
            Some("with torch.no_grad():".into()),
        ),
        (Through::Graph, _) => {
            let why = format!(
                "a tensor that needs gradients keeps its whole graph, and {container} gains one at each step"
            );
            let (fix, code) = match record.scalar {
                true => (
                    "keep only the number",
                    store_with(holder, ".item()", ".item()"),
                ),
                false => (
                    "keep it without its graph",
                    store_with(holder, ".detach()", ".detach().cpu()"),
                ),
            };
            match code {
                None if record.direct && !holder.path.is_many() => Advice::new(
                    why,
                    "cut the graph after each step, or after each stretch that is trained on",
                    Some(format!("{name} = {name}.detach()")),
                ),
                None => Advice::new(
                    why,
                    format!("call .detach() on what goes into {container}"),
                    None,
                ),
                code => Advice::new(why, fix, code),
            }
        }
        (_, HolderState::Cache) => Advice::new(
            "a function's cache keeps its arguments and its results",
            "give the cache a smaller maxsize, or clear it",
            Some(format!("{name}.cache_clear()")),
        ),
        _ if record.models > 1 => Advice::new(
            format!(
                "{container} has {}, of about {} each with their gradients and optimizers",
                count(record.models as usize, "model"),
                bytes(holder.bytes / u64::from(record.models))
            ),
            format!(
                "take each out of {container} when it is finished with, and keep only its results"
            ),
            None,
        ),
        _ if holder.path.is_many() && holder.roles.optimizer > holder.bytes / 4 => Advice::new(
            format!("{container} keeps optimizers, each with its state and its model's weights"),
            format!("take each item out of {container} when it is finished with"),
            None,
        ),
        _ if record.sliced => Advice::new(
            format!(
                "{container} gains a view at each step, and even a small one keeps the whole tensor that it was cut from"
            ),
            "keep a copy of the slice, made by .cpu() or .clone()",
            store_with(holder, "", ".cpu()"),
        ),
        _ => Advice::new(
            format!("{container} gains memory at each step, and keeps it on the GPU"),
            format!("keep in {container} only what is needed, and on the CPU"),
            store_with(holder, "", ".cpu()"),
        ),
    }
}
