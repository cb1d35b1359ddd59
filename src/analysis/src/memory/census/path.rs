//! The expression that leads to a holder, step by step.

use std::fmt;

use crate::frameworks::pytorch;

#[derive(Clone, Debug, PartialEq, Eq)]
enum Step {
    Variable(String),
    /// A list or a dictionary that is still being built, and so has no name.
    Comprehension,
    Attribute(String),
    /// As it is typed, such as `'train'` or `0`.
    Key(String),
    /// Any of a container's items.
    Items,
    /// Any of a module's numbered children.
    Children,
    /// A call that is under way.
    Call,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Path(Vec<Step>);

impl Step {
    fn read(text: &str) -> Self {
        let key = text.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
        match (text, key, text.strip_prefix('.')) {
            ("[...]", ..) => Self::Comprehension,
            ("[*]", ..) => Self::Items,
            (".*", ..) => Self::Children,
            ("(...)", ..) => Self::Call,
            (_, Some(key), _) => Self::Key(key.into()),
            (.., Some(name)) => Self::Attribute(name.into()),
            _ => Self::Variable(text.into()),
        }
    }

    fn is(&self, attribute: &str) -> bool {
        matches!(self, Self::Attribute(name) if name == attribute)
    }
}

fn spell(steps: &[Step]) -> String {
    let one = |step: &Step| match step {
        Step::Variable(name) => name.clone(),
        Step::Comprehension => "[...]".into(),
        Step::Attribute(name) => format!(".{name}"),
        Step::Key(key) => format!("[{key}]"),
        Step::Items => "[*]".into(),
        Step::Children => ".*".into(),
        Step::Call => "(...)".into(),
    };
    steps.iter().map(one).collect()
}

impl Path {
    pub fn new(steps: &[String]) -> Self {
        Self(steps.iter().map(|step| Step::read(step)).collect())
    }

    /// Whether it stands for many objects.
    pub fn is_many(&self) -> bool {
        self.0.contains(&Step::Items) || self.0.contains(&Step::Children)
    }

    pub fn is_in_comprehension(&self) -> bool {
        self.0.first() == Some(&Step::Comprehension)
    }

    pub fn passes(&self, attributes: &[&str]) -> bool {
        (self.0.iter()).any(|step| attributes.iter().any(|name| step.is(name)))
    }

    pub fn ends_with(&self, attribute: &str) -> bool {
        self.0.last().is_some_and(|step| step.is(attribute))
    }

    /// Where it starts.
    pub fn variable(&self) -> String {
        spell(&self.0[..self.0.len().min(1)])
    }

    /// The innermost container of many that it lies in and that a user can reach, or else itself.
    pub fn container(&self) -> String {
        let is_closure = |pair: &[Step]| pair[0] == Step::Items && pair[1].is("__closure__");
        let end = self.0.windows(2).position(is_closure);
        let end = end.or_else(|| self.0.iter().rposition(|step| *step == Step::Items));
        let outer = &self.0[..end.unwrap_or(self.0.len())];
        let nested = outer.iter().rev().take_while(|step| **step == Step::Items);
        spell(&outer[..outer.len() - nested.count()])
    }

    fn without_last(&self, test: impl Fn(&Step) -> bool) -> String {
        spell(&self.0[..self.0.len() - usize::from(self.0.last().is_some_and(test))])
    }

    /// For an optimizer's state, the optimizer; or else itself.
    pub fn owner(&self) -> String {
        self.without_last(|step| step.is(pytorch::STATE))
    }

    /// For a running call, what is called.
    pub fn callee(&self) -> String {
        self.without_last(|step| *step == Step::Call)
    }

    /// Its last name, and how many subscripts follow: `table` and 2 for `a.table['k'][*]`.
    pub fn ending(&self) -> (&str, usize) {
        let mut steps = self.0.iter().rev().enumerate();
        match steps.find(|(_, step)| !matches!(step, Step::Items | Step::Key(_))) {
            Some((depth, Step::Variable(name) | Step::Attribute(name))) => (name, depth),
            _ => ("", 0),
        }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&spell(&self.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(steps: &[&str]) -> Path {
        Path::new(&Vec::from_iter(steps.iter().map(|step| step.to_string())))
    }

    #[test]
    fn a_key_is_never_taken_for_a_step() {
        let odd = path(&["log", "['a[*].b']"]);
        assert!(!odd.is_many());
        assert_eq!(odd.container(), "log['a[*].b']");
        assert_eq!(odd.ending(), ("log", 1));
    }

    #[test]
    fn the_container_is_one_that_can_be_emptied() {
        let nested = path(&["runs", "[*]", ".losses", "[*]", "[*]"]);
        assert_eq!(nested.container(), "runs[*].losses");
        let hook = path(&["hooks", "[*]", ".__closure__", "[*]"]);
        assert_eq!(hook.container(), "hooks");
    }
}
