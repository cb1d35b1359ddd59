//! One line of a trace.

use crate::*;

macro_rules! records {
    ($($tag:literal => $variant:ident($body:ty),)*) => {
        /// One line of a trace. The field `ev` names its kind.
        #[derive(Clone, Debug, PartialEq, serde::Serialize)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        #[serde(tag = "ev")]
        pub enum Record {
            #[serde(rename = "process")]
            Process(Box<Process>),
            $(#[serde(rename = $tag)] $variant($body),)*
        }

        impl Record {
            /// When the line was made.
            pub fn time(&self) -> Micros {
                match self {
                    Self::Process(_) => 0,
                    $(Self::$variant(body) => body.t,)*
                }
            }

            /// Parses a line whose `ev` is known already, which spares serde from buffering it.
            /// `None` is an event of a later version.
            pub(crate) fn parse(tag: &str, line: &str) -> serde_json::Result<Option<Self>> {
                Ok(Some(match tag {
                    "process" => Self::Process(serde_json::from_str(line)?),
                    $($tag => Self::$variant(serde_json::from_str(line)?),)*
                    _ => return Ok(None),
                }))
            }
        }
    };
}

records! {
    "alloc" => Alloc(Block),
    "free" => Free(Block),
    "sample" => Sample(Sample),
    "heartbeat" => Heartbeat(Moment),
    "frame" => Frame(Frame),
    "site" => Site(Site),
    "environment" => Environment(Environment),
    "init" => Init(Init),
    "gpu" => Gpu(Gpu),
    "context" => Context(Context),
    "select" => Select(Select),
    "peak" => Peak(Peak),
    "refusal" => Refusal(Box<Refusal>),
    "census" => Census(Box<Census>),
    "granted" => Granted(Granted),
    "fitted" => Fitted(Fitted),
    "share" => Share(Share),
    "failure" => Failure(Failure),
    "nvml" => Nvml(Nvml),
    "host" => Host(Box<Host>),
    "resident" => Resident(Resident),
    "fork" => Fork(Fork),
    "child" => Child(Child),
    "reparented" => Reparented(Reparented),
    "idle" => Idle(Idle),
    "note" => Note(Note),
    "guard" => Guard(Guard),
    "exception" => Exception(Box<Exception>),
    "exit" => Exit(Exit),
    "resume" => Resume(Moment),
    "provisional" => Provisional(Moment),
}
