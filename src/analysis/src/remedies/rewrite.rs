//! Rewrites a line of the user's Python, only where its shape leaves no doubt.

/// The arguments of the call whose `(` ends just before `from`, and the place of its `)`.
fn arguments(line: &str, from: usize) -> Option<(Vec<&str>, usize)> {
    let (mut depth, mut quote, mut escaped) = (0usize, None, false);
    let (mut found, mut start) = (Vec::new(), from);
    for (place, c) in line[from..]
        .char_indices()
        .map(|(place, c)| (from + place, c))
    {
        match (quote, c) {
            (Some(_), _) if escaped => escaped = false,
            (Some(_), '\\') => escaped = true,
            (Some(open), _) => quote = Some(open).filter(|&open| open != c),
            (None, '"' | '\'') => quote = Some(c),
            (None, '#') => return None,
            (None, '(' | '[' | '{') => depth += 1,
            (None, ')' | ',') if depth == 0 => {
                found.extend(
                    Some(line[start..place].trim()).filter(|argument| !argument.is_empty()),
                );
                if c == ')' {
                    return Some((found, place));
                }
                start = place + 1;
            }
            (None, ')' | ']' | '}') => depth = depth.checked_sub(1)?,
            _ => {}
        }
    }
    None
}

/// The line without its comment.
pub(crate) fn code(line: &str) -> &str {
    let mut quote = None;
    for (place, c) in line.char_indices() {
        match (quote, c) {
            (None, '#') => return line[..place].trim_end(),
            (None, '"' | '\'') => quote = Some(c),
            (Some(open), _) if open == c => quote = None,
            _ => {}
        }
    }
    line
}

fn keyword(argument: &str) -> Option<&str> {
    let (name, value) = argument.split_once('=')?;
    let name = name.trim_end();
    (name.chars().all(|c| c.is_alphanumeric() || c == '_') && !value.starts_with('='))
        .then_some(name)
}

/// The line with one argument of its only call of `function` set, by name or at `position`.
pub(crate) fn set_argument(
    line: &str,
    function: &str,
    name: &str,
    position: usize,
    value: &str,
) -> Option<String> {
    let line = code(line);
    let opening = format!("{function}(");
    let mut calls = line.match_indices(&opening);
    let from = calls.next().filter(|_| calls.next().is_none())?.0 + opening.len();
    let (mut all, end) = arguments(line, from)?;
    if all.iter().any(|argument| argument.starts_with('*')) {
        return None;
    }
    let setting = format!("{name}={value}");
    let named = all
        .iter()
        .position(|argument| keyword(argument) == Some(name));
    match named {
        Some(place) => all[place] = &setting,
        None if all
            .get(position)
            .is_some_and(|argument| keyword(argument).is_none()) =>
        {
            all[position] = value
        }
        None => all.push(&setting),
    }
    let rewritten = format!("{}{}{}", &line[..from], all.join(", "), &line[end..]);
    (rewritten != line).then_some(rewritten)
}

/// Whether a line is anything but one call, of a model that it may know by another name, and of
/// methods on that call's result.
pub(crate) fn calls_more_than(line: &str, model: &str) -> bool {
    let Some((before, _)) = line.split_once('(') else {
        return false;
    };
    let name = model.rsplit('.').next().unwrap_or(model);
    let Some((inner, end)) = arguments(line, before.len() + 1) else {
        return true;
    };
    let is_outermost = before.ends_with(name) || inner.iter().all(|one| !one.contains('('));
    let value = before.rsplit_once(" = ").map_or(before, |parts| parts.1);
    let is_plain = |text: &str| !text.contains(['+', '*', '/', '@']) && !text.contains(" - ");
    !(is_outermost && is_plain(value) && is_plain(&line[end..]) && !line[end..].contains(", "))
}

/// Whether a line is a statement by itself, and not a part of a longer one.
pub(crate) fn is_whole(line: &str) -> bool {
    !line.ends_with([':', ',', '\\'])
        && arguments(&format!("{line})"), 0).is_some_and(|it| it.1 == line.len())
}

/// An expression's last name, and how many subscripts follow: `table` and 2 for `a.table[k][0]`.
fn ending(expression: &str) -> (&str, usize) {
    let (mut depth, mut count) = (0, 0);
    let named = expression.trim_end().trim_end_matches(|character| {
        match character {
            ']' => depth += 1,
            _ if depth == 0 => return false,
            '[' => (depth, count) = (depth - 1, count + usize::from(depth == 1)),
            _ => {}
        }
        true
    });
    let mut words = named.rsplit(|c: char| !c.is_alphanumeric() && c != '_');
    (words.next().unwrap_or(named), count)
}

/// A line that appends a value to a list, adds it to a total, or puts it under a key.
pub(crate) struct Store<'l> {
    /// The last name in what it stores into, and how many subscripts below that the value lies.
    pub target: &'l str,
    pub depth: usize,
    pub appends: bool,
    before: &'l str,
    value: &'l str,
}

impl<'l> Store<'l> {
    /// `total` is the expression in `total = total + value`.
    pub fn read(line: &'l str, total: &str) -> Option<Self> {
        let sum = format!("{total} = {total} + ");
        let mut marks = [".append(", " += ", sum.as_str(), "] = "].into_iter();
        let end = marks.find_map(|mark| Some(line.find(mark)? + mark.len()))?;
        let (before, rest) = line.split_at(end);
        let (into, value, appends) = match before.strip_suffix(".append(") {
            Some(list) => (list, rest.strip_suffix(')')?, true),
            None => (before.split('=').next()?.trim_end_matches('+'), rest, false),
        };
        let (target, subscripts) = ending(into);
        let depth = subscripts + usize::from(appends);
        is_whole(line).then_some(Self {
            target,
            depth,
            appends,
            before,
            value,
        })
    }

    /// The line, with a method called on the value if that is one expression.
    pub fn with_call(&self, call: &str) -> Option<String> {
        let (before, value, after) = (self.before, self.value, if self.appends { ")" } else { "" });
        // What lies outside any brackets says whether the call can simply be added.
        let (mut depth, mut outside) = (0, String::new());
        for character in value.chars() {
            depth -= i32::from(")]}".contains(character));
            outside.extend((depth == 0).then_some(character));
            depth += i32::from("([{".contains(character));
        }
        let is_one = depth == 0 && value.starts_with(char::is_alphabetic) && !outside.contains(',');
        let is_simple = (outside.chars()).all(|c| c.is_alphanumeric() || "_.()[]".contains(c));
        let call = match value.ends_with(".cpu()") {
            true => call.trim_end_matches(".cpu()"),
            false => call,
        };
        is_one.then(|| match is_simple {
            true => format!("{before}{value}{call}{after}"),
            false => format!("{before}({value}){call}{after}"),
        })
    }
}

/// The line with each of `spellings` replaced, if it has any.
pub(crate) fn replace(line: &str, spellings: &[(&str, &str)]) -> Option<String> {
    let line = code(line);
    let swap = |text: String, (old, new): &(&str, &str)| text.replace(old, new);
    Some(spellings.iter().fold(line.to_owned(), swap)).filter(|rewritten| rewritten != line)
}

/// A line that loads a checkpoint, made to load it to the CPU.
pub(crate) fn load_to_cpu(line: &str) -> Option<String> {
    const CPU: &str = "\"cpu\"";
    (set_argument(line, "torch.load", "map_location", 1, CPU))
        .or_else(|| set_argument(line, "jit.load", "map_location", 1, CPU))
        .or_else(|| set_argument(line, "load_file", "device", 1, CPU))
        .or_else(|| set_argument(line, "safe_open", "device", 2, CPU))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loads_are_sent_to_the_cpu() {
        for (line, expected) in [
            (
                "s = torch.load(path)  # why",
                r#"s = torch.load(path, map_location="cpu")"#,
            ),
            (
                r#"o.load_state_dict(torch.load(f"{d},)")["o"])"#,
                r#"o.load_state_dict(torch.load(f"{d},)", map_location="cpu")["o"])"#,
            ),
            (
                r#"torch.load(p, map_location={"cuda:0": f"cuda:{r}", 1: 2}, mmap=True)"#,
                r#"torch.load(p, map_location="cpu", mmap=True)"#,
            ),
            (
                "torch.load(p, device, pickle)",
                r#"torch.load(p, "cpu", pickle)"#,
            ),
            (
                "torch.load(p, weights_only=True,)",
                r#"torch.load(p, weights_only=True, map_location="cpu")"#,
            ),
            (
                "load_file(p, device='cuda')",
                r#"load_file(p, device="cpu")"#,
            ),
        ] {
            assert_eq!(load_to_cpu(line).as_deref(), Some(expected));
        }
    }

    #[test]
    fn a_line_that_runs_more_than_one_model_is_told_apart() {
        for (line, expected) in [
            ("target = teacher(x)", false),
            ("target = self.teacher(x.to(device)).softmax(-1)", false),
            ("return net(x, mask)", false),
            ("loss = head(teacher(x)).mean()", true),
            ("loss = student(x) - teacher(x)", true),
            ("loss = out * teacher(x)", true),
            ("a, b = teacher(x), student(x)", true),
        ] {
            assert_eq!(calls_more_than(line, "run.teacher"), expected, "{line}");
        }
    }

    #[test]
    fn doubtful_lines_are_left_alone() {
        for line in [
            "state = torch.load(",
            "torch.load(p, **options)",
            "torch.load(a), torch.load(b)",
            r#"torch.load(p, map_location="cpu")"#,
            "resume(path)  # torch.load(path)",
        ] {
            assert_eq!(load_to_cpu(line), None, "{line}");
        }
    }
}
