//! Why a stray context opens, and what to change. Refusals that strays cause give the same advice.

use std::sync::Arc;

use gpuwatch_trace::{Context, Ordinal};

use crate::job::{Job, Proc, ProcId, opening_stack};
use crate::rewrite::{self, load_to_cpu, replace};
use crate::{Cause, Role, Site, Stack, Standing};

/// A reason, a remedy, and code to paste if there is any.
pub(crate) struct Advice {
    pub why: String,
    pub fix: String,
    pub code: Option<String>,
}

impl Advice {
    pub fn new(why: impl Into<String>, fix: impl Into<String>, code: Option<String>) -> Self {
        Self {
            why: why.into(),
            fix: fix.into(),
            code,
        }
    }
}

/// The text of a line, if it is surely the one that ran.
pub(crate) fn source(site: Option<&Site>) -> Option<&str> {
    site.filter(|site| !site.source_changed)?
        .source
        .as_deref()
        .map(rewrite::code)
}

pub(crate) fn uses_torch(proc: &Proc) -> bool {
    let in_torch = |stack: &Stack| {
        stack
            .python
            .iter()
            .any(|frame| frame.path().contains("torch/"))
    };
    proc.trace
        .used()
        .any(|(_, usage)| usage.totals.tensors.is_some())
        || proc
            .trace
            .stacks()
            .any(|stack| stack.grad.is_some() || in_torch(stack))
}

/// Python for the number of the GPU that the launcher means for a rank.
fn local_rank(proc: &Proc) -> String {
    let names = [
        "LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "MPI_LOCALRANKID",
        "SLURM_LOCALID",
    ];
    let states_it =
        |name: &&str| proc.trace.var(name).and_then(|value| value.parse().ok()) == proc.local_rank;
    match names
        .into_iter()
        .find(states_it)
        .filter(|_| proc.local_rank.is_some())
    {
        Some(name) => format!("int(os.environ[\"{name}\"])"),
        None => "rank".into(),
    }
}

/// The line that makes a rank's own GPU the default one, if the rank runs PyTorch.
pub(crate) fn set_device_by_rank(proc: &Proc) -> Option<String> {
    uses_torch(proc).then(|| format!("torch.cuda.set_device({})", local_rank(proc)))
}

/// Python for the GPU that a process works on.
fn own_device(proc: &Proc) -> String {
    match proc.homes.as_deref() {
        Some(&[home]) if proc.local_rank.or(proc.rank) == Some(home) => local_rank(proc),
        Some(&[home]) if proc.role == Role::Main => home.to_string(),
        _ => "device".into(),
    }
}

/// A process's call on a GPU that is not its own.
pub(crate) struct Stray<'j, 'a> {
    job: &'j Job<'a>,
    id: ProcId,
    ordinal: Ordinal,
    stack: Option<&'j Arc<Stack>>,
}

impl<'j, 'a> Stray<'j, 'a> {
    pub fn new(
        job: &'j Job<'a>,
        id: ProcId,
        ordinal: Ordinal,
        stack: Option<&'j Arc<Stack>>,
    ) -> Self {
        Self {
            job,
            id,
            ordinal,
            stack,
        }
    }

    fn opening(&self) -> Option<&Context> {
        let usage = self.job[self.id].trace.gpus.get(&self.ordinal)?;
        usage.opening.as_deref()
    }

    /// Whether the same call also opened a stray on another GPU, as a loop over all of them does.
    fn is_one_of_many(&self) -> bool {
        let proc = &self.job[self.id];
        let line = self.stack.and_then(|stack| stack.user_frame());
        let mut strays = (proc.trace.used())
            .filter(|&(other, _)| other != self.ordinal && proc.standing(other) == Standing::Stray);
        line.is_some()
            && strays.any(|(_, usage)| {
                opening_stack(proc, usage).and_then(|stack| stack.user_frame()) == line
            })
    }

    /// Whether the process had come to its own GPU before it came to this one.
    fn is_after_home(&self) -> bool {
        let proc = &self.job[self.id];
        let came = self.opening().map_or(u64::MAX, |opening| opening.t);
        let homes = proc.homes.iter().flatten();
        let mut openings = homes.filter_map(|home| proc.trace.gpus.get(home)?.opening.as_ref());
        openings.any(|opening| opening.t < came)
    }

    /// Why the call went to that GPU.
    pub fn cause(&self) -> Cause {
        let (proc, ordinal, stack) = (
            &self.job[self.id],
            self.ordinal,
            self.stack.map(|stack| &**stack),
        );
        let tid = self.opening().map(|opening| opening.tid);
        let reading = stack.map(|stack| stack.reading.clone()).unwrap_or_default();
        let homes = proc
            .homes
            .iter()
            .flatten()
            .filter_map(|home| proc.trace.gpus.get(home));
        let choosers: Vec<u32> = homes
            .filter_map(|usage| Some(usage.opening.as_ref()?.tid))
            .collect();
        // Where the whole program runs inside an import, the import explains nothing.
        let outermost = |stack: &Stack| {
            let place = stack
                .python
                .iter()
                .position(|frame| frame.path().contains("importlib._bootstrap"));
            place.and_then(|place| stack.python[..place].last()?.file.clone())
        };
        let work = proc
            .trace
            .stack(proc.trace.last_site)
            .filter(|_| proc.launches() > 0);
        let at_home = proc
            .homes
            .iter()
            .flatten()
            .filter_map(|home| opening_stack(proc, proc.trace.gpus.get(home)?));
        let same_import = |other: &Arc<Stack>| outermost(other) == stack.and_then(outermost);
        let all_in_import = work.is_some_and(same_import) && at_home.into_iter().any(same_import);
        if proc.workless {
            Cause::HelperProcess
        } else if reading.collective {
            // Collectives of objects unpickle tensors, and no checkpoint is to blame.
            Cause::Collective
        } else if reading.deserialiser {
            Cause::CheckpointLoad
        } else if reading.empty_cache {
            Cause::EmptyCache
        } else if reading.importing && !all_in_import {
            Cause::ImportTime
        } else if ordinal != 0 {
            Cause::Unknown
        } else if tid.is_some_and(|tid| !choosers.is_empty() && !choosers.contains(&tid)) {
            Cause::ThreadDefaultDevice
        } else {
            Cause::DefaultDevice
        }
    }

    /// What to change.
    pub fn advice(&self) -> Advice {
        let (proc, stack) = (&self.job[self.id], self.stack);
        let gpu = &self.job.gpus[proc.gpus[&self.ordinal]].label;
        let site = self.job.site(self.id, stack);
        let site = site.as_ref();
        let device = own_device(proc);
        let set_device = uses_torch(proc).then(|| format!("torch.cuda.set_device({device})"));
        let line = source(site).unwrap_or("");
        let first = "set the device before this line, at the start of the process";
        let called = |name: &str| {
            stack.is_some_and(|stack| stack.python.iter().any(|frame| frame.name().contains(name)))
        };
        match self.cause() {
            Cause::CheckpointLoad => checkpoint(stack, site, gpu),
            Cause::ThreadDefaultDevice => thread(stack, set_device),
            // Its ranks would inherit an empty list of GPUs.
            Cause::HelperProcess if proc.role == Role::Launcher => Advice::new(
                "this call opens a context in the process that only starts the others, and the context stays until it ends",
                "move this call into the workers, or ask NVML, which needs no context",
                None,
            ),
            Cause::HelperProcess => Advice::new(
                "this call starts CUDA in a process that runs next to nothing on a GPU, and the context stays until the process ends",
                "keep this call out of that process, or hide the GPUs from it before it first uses CUDA",
                stack
                    .filter(|stack| !stack.python.is_empty())
                    .map(|_| "os.environ[\"CUDA_VISIBLE_DEVICES\"] = \"\"".into()),
            ),
            Cause::ImportTime => {
                let on_cpu = [
                    (".cuda()", ""),
                    (".to(\"cuda\")", ""),
                    (".to('cuda')", ""),
                    ("device=\"cuda\"", "device=\"cpu\""),
                    ("device='cuda'", "device='cpu'"),
                ];
                let why = "this line runs while its module is imported, before the process has chosen its GPU";
                match replace(line, &on_cpu) {
                    Some(code) => Advice::new(
                        why,
                        "create it on the CPU, and move it to the GPU where it is used",
                        Some(code),
                    ),
                    None => Advice::new(
                        why,
                        "move this call into a function, or set the device before the import",
                        set_device,
                    ),
                }
            }
            Cause::EmptyCache => Advice::new(
                "emptying the cache uses the current device, which is 0 until one is set",
                first,
                set_device,
            ),
            Cause::Collective
                if called("_object") && stack.is_some_and(|stack| stack.reading.deserialiser) =>
            {
                Advice::new(
                    "a collective of objects pickles GPU tensors, and every receiver rebuilds them on the sender's GPU",
                    "move the tensors to the CPU with .cpu() before this call, or send them with a collective of tensors such as all_gather",
                    None,
                )
            }
            Cause::Collective if called("init_process_group") || self.ordinal != 0 && called("barrier") => Advice::new(
                "a process group takes its GPU from device_id, or else from the rank's number, whatever set_device says",
                "set the device, and name the same one when the group is made",
                set_device.map(|line| format!("{line}\ntorch.distributed.init_process_group(\"nccl\", device_id=torch.device(\"cuda\", {device}))")),
            ),
            Cause::Collective if self.ordinal == 0 => Advice::new(
                "the collective uses the current device, which is 0 until one is set",
                "set the device before init_process_group and any collective",
                set_device,
            ),
            Cause::DefaultDevice | Cause::Unknown if self.is_one_of_many() => Advice::new(
                "this line goes to one GPU after another, and each visit opens a context",
                "use only the process's own GPU here; NVML can ask about the others without a context",
                None,
            ),
            Cause::DefaultDevice => {
                let (named, call) = (
                    format!("torch.device(\"cuda\", {device})"),
                    format!(".cuda({device})"),
                );
                match replace(
                    line,
                    &[
                        ("\"cuda:0\"", &named),
                        ("'cuda:0'", &named),
                        (".cuda(0)", &call),
                        ("set_device(0)", &format!("set_device({device})")),
                        ("device=0)", &format!("device={device})")),
                    ],
                ) {
                    Some(code) => Advice::new(
                        "this line names device 0 in every process",
                        "name the process's own GPU",
                        Some(code),
                    ),
                    None if self.is_after_home() => Advice::new(
                        "the process had used its own GPU, but this call used device 0: it names that device, or no other was made current",
                        "set the device at the start of the process, and name no other in this call",
                        set_device,
                    ),
                    None => Advice::new(
                        "this call used device 0, which is every process's current device until it sets another",
                        first,
                        set_device,
                    ),
                }
            }
            _ => Advice::new(
                "the trace does not show why this call chose that GPU",
                "check which device this line uses; if it is meant, accept it with --allow stray-context:unknown",
                None,
            ),
        }
    }
}

/// Loading a checkpoint to the CPU: the user's own line if it can be rewritten, else the call.
pub(crate) fn load_on_cpu(stack: Option<&Arc<Stack>>, site: Option<&Site>) -> Option<String> {
    let within = |part: &str| {
        stack.is_some_and(|s| {
            s.python
                .iter()
                .chain(&s.native)
                .any(|f| f.path().contains(part))
        })
    };
    source(site).and_then(load_to_cpu).or_else(|| {
        if within("safetensors") {
            Some("load_file(path, device=\"cpu\")".into())
        } else {
            within("torch/serialization.py")
                .then(|| "torch.load(path, map_location=\"cpu\")".into())
        }
    })
}

fn checkpoint(stack: Option<&Arc<Stack>>, site: Option<&Site>, gpu: &str) -> Advice {
    let frames = stack.map_or(&[][..], |stack| &stack.python);
    let line = source(site).unwrap_or("");
    let mapped = line.contains("map_location")
        || frames
            .iter()
            .any(|frame| frame.name() == "restore_location");
    let plain_cuda = ["\"cuda\"", "'cuda'", "=\"cuda:0\"", "='cuda:0'"]
        .iter()
        .any(|name| line.contains(name));
    let code = load_on_cpu(stack, site);
    let to_cpu = "load to the CPU; load_state_dict then copies to the right GPU";
    if frames
        .iter()
        .any(|frame| frame.name() == "_load_from_bytes")
    {
        let why = "a pickled tensor returns to the GPU that it was pickled from";
        Advice::new(
            why,
            "move tensors to the CPU with .cpu() before they are pickled",
            None,
        )
    } else if plain_cuda && !line.contains('{') {
        Advice::new(
            format!("the load names the default device, which is {gpu} in every process"),
            to_cpu,
            code,
        )
    } else if mapped {
        let why = format!(
            "map_location does not send these tensors to the rank's own GPU: a map leaves every \
             device that it does not name where it was, here on {gpu}"
        );
        Advice::new(why, format!("the map missed {gpu}, so {to_cpu}"), code)
    } else if frames
        .iter()
        .any(|frame| frame.path().contains("serialization.py"))
    {
        Advice::new(
            "the checkpoint's tensors return to the GPU that they were saved from",
            to_cpu,
            code,
        )
    } else {
        Advice::new(
            format!("the loader was left to choose a device, and chose {gpu}"),
            to_cpu,
            code,
        )
    }
}

fn thread(stack: Option<&Arc<Stack>>, set_device: Option<String>) -> Advice {
    let name = stack.and_then(|stack| stack.thread.as_deref());
    let native = stack
        .filter(|stack| stack.python.is_empty())
        .and_then(|stack| stack.library());
    let mut thread = match name {
        _ if stack.is_some_and(|stack| stack.main_thread) => "the main thread".into(),
        // A Python thread most often has only the interpreter's name.
        Some(name) if name.starts_with("python") && native.is_none() => "this thread".into(),
        Some(name) => format!("thread \"{name}\""),
        None => "this thread".into(),
    };
    if let Some(library) = native {
        thread = format!("{thread} of {library}");
    }
    let why = format!(
        "each thread has its own current device, which starts as 0, and {thread} never set it"
    );
    let narrow = "give each rank only its own GPU with CUDA_VISIBLE_DEVICES";
    match native {
        _ if name == Some("pt_data_pin") => Advice::new(
            why,
            "set the device before the DataLoader is iterated, so that its pinning thread takes it over",
            set_device,
        ),
        Some(library) => Advice::new(
            why,
            format!("have {library} call cudaSetDevice on that thread first, or {narrow}"),
            None,
        ),
        None => Advice::new(why, "set the device first thing in that thread", set_device),
    }
}
