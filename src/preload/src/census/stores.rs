//! The user's lines that fill a holder, and that train on it, going by the bytecode.

use gpuwatch_trace::{HolderState, Through};

use super::budget::Budget;
use super::bytecode::{ADDERS, Statement};
use super::holders::{Holder, Line, Step};
use super::program::Program;
use super::python::Code;

/// What these give has no graph.
const CUTS: [&str; 5] = ["item", "detach", "data", "numpy", "tolist"];

/// The last variable, attribute or key on a path.
fn last_named<'p>(path: &[Step<'p>]) -> Option<Step<'p>> {
    let is_named = |step: &&Step| step.name().is_some_and(|name| !name.contains("__"));
    path.iter().rfind(is_named).copied()
}

/// How a statement would fill a target.
#[derive(Clone, Copy, PartialEq)]
enum Filling {
    Assigns,
    /// A graph is also joined by writing into a part of its tensor.
    AssignsOrWrites,
    AddsInto,
}

/// How likely a statement is to be the one that fills a target.
fn rank(statement: &Statement, target: Step, filling: Filling) -> Option<u8> {
    let name = target.name()?;
    let reads = statement.loads(name);
    if filling == Filling::AddsInto && statement.adds && reads {
        let is_target = ADDERS
            .iter()
            .any(|&adder| statement.reads.contains(&(name, adder)));
        let is_variable = matches!(target, Step::Variable(_));
        let is_alike = statement
            .reads
            .iter()
            .any(|it| it.1 == name && it.0.is_empty() == is_variable);
        Some(3 + u8::from(is_target && is_alike))
    } else if filling == Filling::AssignsOrWrites && statement.sets_item && reads {
        Some(1)
    } else {
        let only_clears = statement.has_none && statement.reads.len() <= 1;
        let assigns = !matches!(target, Step::Key(_)) && statement.stores(name) && !only_clears;
        assigns.then_some(if reads { 2 } else { statement.in_loop.into() })
    }
}

#[derive(Clone, Copy)]
pub struct Stores<'p> {
    pub program: &'p Program<'p>,
    pub budget: &'p Budget,
}

impl<'p> Stores<'p> {
    /// What `judge` gives for each statement of some functions, with its line.
    fn judge<T>(
        self,
        codes: impl Iterator<Item = Code<'p>>,
        judge: impl Fn(Code<'p>, &Statement<'p>) -> Option<T>,
    ) -> Vec<(T, Line<'p>)> {
        let mut found = Vec::new();
        for code in codes.take_while(|_| self.budget.has_time()) {
            let statements = self.program.reader.statements(code);
            found.extend(
                statements
                    .iter()
                    .filter_map(|it| Some((judge(code, it)?, (code, it.line)))),
            );
        }
        found
    }

    fn lines_where(
        self,
        codes: impl Iterator<Item = Code<'p>>,
        test: impl Fn(Code<'p>, &Statement<'p>) -> bool,
    ) -> Vec<Line<'p>> {
        let found = self.judge(codes, |code, it| test(code, it).then_some(()));
        found.into_iter().map(|it| it.1).collect()
    }

    fn likeliest(self, codes: Vec<Code<'p>>, target: Step<'p>, filling: Filling) -> Vec<Line<'p>> {
        let codes = codes
            .into_iter()
            .filter(|code| target.name().is_some_and(|it| code.mentions(it)));
        let ranked = self.judge(codes, |_, statement| rank(statement, target, filling));
        let best = ranked.iter().map(|it| it.0).max();
        ranked
            .into_iter()
            .filter(|it| Some(it.0) == best)
            .map(|it| it.1)
            .collect()
    }

    fn stores_at(self, holder: &Holder<'p>, path: &[Step<'p>]) -> Vec<Line<'p>> {
        let Some(target) = last_named(path) else {
            return Vec::new();
        };
        let filling = match path.last() {
            Some(Step::AnyItem | Step::Key(_)) => Filling::AddsInto,
            _ if holder.through == Through::Graph => Filling::AssignsOrWrites,
            _ => Filling::Assigns,
        };
        let codes = match holder.scope.filter(|_| target == path[0]) {
            Some(scope) => scope.with_nested(),
            None => self.program.functions_with(holder.owner),
        };
        self.likeliest(codes, target, filling)
    }

    /// The user's lines that may store into a holder.
    pub fn stores(self, holder: &Holder<'p>) -> Vec<Line<'p>> {
        let (functions, mut path) = (
            || self.program.functions_with(holder.owner),
            &holder.path[..],
        );
        if holder.line.is_some() || holder.state != HolderState::Held {
            return Vec::from_iter(holder.line);
        }
        if !holder.cycle.is_empty() {
            let of_link =
                |link| self.likeliest(functions(), Step::Attribute(link), Filling::Assigns);
            return holder.link.map_or(Vec::new(), of_link);
        }
        if path.last() == Some(&Step::Attribute("grad")) {
            let asking = functions()
                .into_iter()
                .filter(|it| it.constant_texts().any(|text| text == "create_graph"));
            return self.lines_where(asking, |_, statement| statement.loads("backward"));
        }
        if let Some(place) = path
            .iter()
            .position(|&step| step == Step::Attribute("__defaults__"))
        {
            let name = last_named(&path[..place]).and_then(Step::name);
            let named = functions()
                .into_iter()
                .filter(|code| Some(code.name()) == name);
            let adds_to_argument = |code: Code, it: &Statement| {
                it.adds
                    && code
                        .arguments()
                        .iter()
                        .any(|name| it.reads.contains(&("", name)))
            };
            return self.lines_where(named, adds_to_argument);
        }
        let mut lines = self.stores_at(holder, path);
        if let ([], [table @ .., Step::Key(_)]) = (&lines[..], path) {
            // The key may be in a variable.
            lines = self.stores_at(holder, &[table, &[Step::AnyItem]].concat());
        }
        // If it is set once in each item, what matters is the line that adds the items.
        while lines.iter().all(|line| line.0.name() == "__init__")
            && let Some(items) = path[..path.len() - 1]
                .iter()
                .rposition(|&it| it == Step::AnyItem)
        {
            path = &path[..=items];
            lines = self.stores_at(holder, path);
        }
        lines
    }

    /// For losses that are summed or listed at some `lines`: the line that will train on them all.
    pub fn backward_on(self, holder: &Holder<'p>, lines: &[Line<'p>]) -> Option<Line<'p>> {
        let reader = &self.program.reader;
        let adds = |&(code, line): &Line<'p>| {
            reader
                .statements(code)
                .iter()
                .any(|it| it.adds && it.line == line)
        };
        let names = Vec::from_iter(holder.path.iter().filter_map(|step| step.name()));
        let (&name, above) = names.split_last()?;
        if holder.through != Through::Graph || !(holder.scalar || lines.iter().any(adds)) {
            return None;
        }
        let codes = match holder.scope.filter(|_| above.is_empty()) {
            Some(scope) => vec![scope],
            None => self.program.functions_with(holder.owner),
        };
        let owners = above.last().map_or(vec![""], |&owner| vec![owner, "self"]);
        let mut training = codes
            .into_iter()
            .filter(|it| it.names().contains(&"backward") && it.mentions(name));
        training.find_map(|code| {
            let mut sources = Vec::from_iter(owners.iter().map(|&owner| (owner, name)));
            for it in reader.statements(code).iter() {
                let only_adds = it.adds && it.reads.iter().any(|read| read.0 == name);
                if only_adds || !it.reads.iter().any(|read| sources.contains(read)) {
                    continue;
                }
                if it.loads("backward") {
                    return Some((code, it.line));
                }
                if !CUTS.iter().any(|cut| it.loads(cut)) {
                    let lists = it
                        .reads
                        .iter()
                        .filter(|read| ADDERS.contains(&read.1))
                        .map(|read| read.0);
                    sources.extend(it.variables().chain(lists).map(|other| ("", other)));
                }
            }
            None
        })
    }
}
