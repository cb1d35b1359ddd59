//! The command line of `gpuwatch fit`.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::time::Duration;

use gpuwatch_analysis::{CARDS, Card};

use crate::render::Format;
use crate::units;

pub const EXAMPLES: &str = "\
Examples:
  gpuwatch fit --gpu h100 --gpus 8 -- torchrun --nproc-per-node 8 train.py
  gpuwatch fit --memory 24GiB --search 1..512 -- python train.py --batch {}

Exit status: 0 it fits (with --search, some value does), 1 it does not, 2 it cannot be told.";

#[derive(Clone, Debug, clap::Args)]
#[command(group(clap::ArgGroup::new("card").required(true)))]
pub struct FitArgs {
    /// The card, such as h100 or rtx4090; a wrong name lists them all
    #[arg(long, value_name = "NAME", group = "card", value_parser = card)]
    pub gpu: Option<&'static Card>,

    /// The size of a card that has no name here, such as 24GiB
    #[arg(long, value_name = "SIZE", group = "card", value_parser = memory)]
    pub memory: Option<u64>,

    /// How many of them
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=32))]
    pub gpus: u32,

    /// Cut all training short after N optimizer steps [default: each loop, once its memory has settled]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub steps: Option<u32>,

    /// Find the largest number that fits, in the place of each {} in COMMAND
    #[arg(long, value_name = "LOW..HIGH", value_parser = range)]
    pub search: Option<RangeInclusive<u64>>,

    /// Give up on a run that has not ended by then
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = units::duration)]
    pub time_limit: Duration,

    /// Show the job's output, on standard error
    #[arg(short, long)]
    pub verbose: bool,

    /// The form of the report
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,

    /// Write the report to FILE, not to standard output
    #[arg(short, long, value_name = "FILE", value_hint = clap::ValueHint::FilePath)]
    pub output: Option<PathBuf>,

    /// Leave out host names, user names, directories, arguments, source text and the job's output
    #[arg(long)]
    pub redact: bool,

    /// Room in RAM for what the job writes, which is thrown away [default: a quarter of it]
    #[arg(long, value_name = "SIZE", value_parser = units::size, help_heading = "Sandbox")]
    pub scratch: Option<u64>,

    /// Let the job reach the network, as for a download; it can then log garbage to a tracker
    #[arg(long, help_heading = "Sandbox")]
    pub allow_network: bool,

    /// Run without a sandbox: the job can then overwrite your files with garbage, and reach the network
    #[arg(long, help_heading = "Sandbox")]
    pub no_sandbox: bool,

    /// The job, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
}

fn card(name: &str) -> Result<&'static Card, String> {
    let plain = |name: &str| name.to_ascii_lowercase().replace([' ', '-', '_'], "");
    let wanted = match plain(name).as_str() {
        "h10080gb" | "a10080gb" | "v10016gb" => plain(name)[..4].to_owned(),
        other => other.to_owned(),
    };
    CARDS
        .iter()
        .find(|card| plain(card.name) == wanted)
        .ok_or_else(|| {
            format!(
                "the cards are {}; for another, give --memory",
                CARDS.map(|card| card.name).join(", ")
            )
        })
}

fn memory(text: &str) -> Result<u64, &'static str> {
    let bytes = units::size(text)?;
    (64 << 20..=1 << 42)
        .contains(&bytes)
        .then_some(bytes)
        .ok_or("expected a size from 64MiB to 4TiB")
}

fn range(text: &str) -> Result<RangeInclusive<u64>, &'static str> {
    let number = |text: &str| text.parse::<u32>().ok().map(u64::from);
    let ends = text
        .split_once("..")
        .and_then(|(low, high)| Some(number(low)?..=number(high)?));
    ends.filter(|range| !range.is_empty())
        .ok_or("expected two whole numbers, the lower first, such as 1..512")
}

impl FitArgs {
    /// The command, with a value in the place of each `{}`.
    pub fn command_with(&self, value: Option<u64>) -> Vec<OsString> {
        let text = value.map_or("{}".to_owned(), |value| value.to_string());
        let fill = |word: &OsString| {
            let mut rest = word.as_bytes();
            let mut filled = Vec::new();
            while let Some(place) = memchr::memmem::find(rest, b"{}") {
                filled.extend([&rest[..place], text.as_bytes()].concat());
                rest = &rest[place + 2..];
            }
            OsString::from_vec([&filled, rest].concat())
        };
        self.command.iter().map(fill).collect()
    }
}
