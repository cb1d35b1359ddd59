//! What is recorded of a command line.

use super::secrets::{MASK, mask_arguments};
use crate::config::Arguments;
use crate::hash::mix;

/// The start of the code with which `multiprocessing` starts a child.
const SPAWNED: &str = "from multiprocessing.";
const SHELLS: [&str; 5] = ["sh", "bash", "dash", "zsh", "ksh"];

pub fn is_spawned_or_titled(command: &[String]) -> bool {
    command.first().is_some_and(|title| title.contains("::"))
        || command.iter().any(|word| word.starts_with(SPAWNED))
}

fn is_name(word: &str, marks: &str) -> bool {
    word.chars()
        .all(|c| c.is_alphanumeric() || marks.contains(c))
}

/// Whether it is a number such as a size or a rate. A longer one may be an account or a key.
fn is_number(word: &str) -> bool {
    let significant = word.trim_matches(['-', '0', '.']);
    let digits = significant.bytes().filter(u8::is_ascii_digit).count();
    word.contains(|c: char| c.is_ascii_digit())
        && digits <= 7
        && word.len() <= 20
        && word.parse::<f64>().is_ok()
}

/// The place of an interpreter's script or module.
fn script(command: &[String]) -> Option<usize> {
    let program = command.first()?.rsplit('/').next()?;
    let is_python = program.starts_with("python") || program.starts_with("pypy");
    if !is_python && !SHELLS.contains(&program) {
        return None;
    }
    let mut words = command.iter().enumerate().skip(1);
    loop {
        match words.next()? {
            (_, word)
                if ["-W", "-X", "-o", "-O"].contains(&word.as_str())
                    && is_python != word.ends_with(['o', 'O']) =>
            {
                _ = words.next()
            }
            // The code follows, or is read from standard input.
            (_, word) if word == "-" => return None,
            (_, word)
                if word.starts_with("--") || word.starts_with("-W") || word.starts_with("-X") => {}
            (_, word)
                if word.starts_with('-')
                    && word.contains(if is_python { &['c'][..] } else { &['c', 's'] }) =>
            {
                return None;
            }
            (_, word) if is_python && word.starts_with("-m") && word.len() > 2 => return None,
            (_, word) if word.starts_with('-') => {}
            (place, word) => return is_name(word, "/._-+ ").then_some(place),
        }
    }
}

/// The name of an option, and a value that is a number.
fn harmless(word: &str) -> String {
    let (name, value) = word.split_once('=').unzip();
    let name = name.unwrap_or(word);
    match (name.strip_prefix("--"), value) {
        _ if is_number(word) => word.to_owned(),
        (Some(long), _) if long.len() > 64 || !is_name(long, "._-") => MASK.to_owned(),
        (Some(_), Some(value)) if !is_number(value) => format!("{name}={MASK}"),
        (Some(_), _) => word.to_owned(),
        _ if word.starts_with('-') => match word.char_indices().nth(2) {
            Some((end, _)) => format!("{}{MASK}", &word[..end]),
            None => word.to_owned(),
        },
        _ => MASK.to_owned(),
    }
}

/// A command line, as the kernel gives it, with its secrets masked.
pub fn masked(text: &str) -> Vec<String> {
    mask_arguments(text.trim_end_matches('\0').split_terminator('\0'))
}

/// Tells most different commands apart, whatever their numbers. It is too short to tell more.
pub fn shape(masked: &[String]) -> u16 {
    let bytes = masked.iter().flat_map(|word| word.bytes());
    let letters = bytes.filter(|byte| !byte.is_ascii_digit());
    letters.fold(0, |hash, byte| mix(hash, byte.into())) as u16
}

/// What is kept of a masked command line, cut to about `most` bytes.
pub fn kept(mut command: Vec<String>, how: Arguments, most: usize) -> Vec<String> {
    if how != Arguments::Masked {
        if how == Arguments::Name {
            command.truncate(1);
            for program in &mut command {
                // The directory is not needed, and a title's later words may be paths too.
                let first = program.split(' ').next().unwrap_or("");
                *program = first.rsplit('/').next().unwrap_or("").to_owned();
            }
        }
        let script = script(&command);
        if how == Arguments::Program {
            command.truncate(script.map_or(1, |place| place + 1));
        }
        let mut after_password = false;
        for (place, word) in command.iter_mut().enumerate() {
            // Many programs take a password so, and one may be all digits.
            let is_password = std::mem::replace(&mut after_password, word == "-p");
            *word = match word.split(' ').next().unwrap_or("") {
                // A process that gives itself a title may put its arguments in it.
                program if place == 0 && is_name(program, "/._-+:") => program.to_owned(),
                _ if Some(place) == script => continue,
                _ if word.starts_with(SPAWNED) => format!("{SPAWNED}{MASK}"),
                _ if is_password && !word.starts_with('-') => MASK.to_owned(),
                _ => harmless(word),
            };
        }
    }
    let mut room = most;
    command.retain_mut(|argument| {
        let keep = room > 0;
        if argument.len() >= room {
            let end = (0..room).rfind(|&end| argument.is_char_boundary(end));
            argument.truncate(end.unwrap_or(0));
            argument.push('…');
        }
        room = room.saturating_sub(argument.len() + 1);
        keep
    });
    command
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn safe_keeps_the_program_its_script_the_names_of_options_and_numbers() {
        let cases = [
            (
                "python3|-u|a/train.py|--lr|1e-3|--to|x|-phunter2|k=v",
                "python3 -u a/train.py --lr 1e-3 --to *** -p*** ***",
            ),
            (
                "python|-W|x|-m|a.b|--n=-4|--s=x|--password|1234",
                "python -W *** -m a.b --n=-4 --s=*** --password ***",
            ),
            ("python|-uc|code|x", "python -u*** *** ***"),
            ("python|-mpkg|x", "python -m*** ***"),
            ("bash|-lc|run", "bash -l*** ***"),
            ("bash|-o|pipefail|job.sh|x", "bash -o *** job.sh ***"),
            ("serve|x.py|--a b|inf", "serve *** *** ***"),
            (
                "serve|-p|1234|-b|8|4111111111111111|1000000000|0.000125",
                "serve -p *** -b 8 *** 1000000000 0.000125",
            ),
            ("ray::Worker.train --to x", "ray::Worker.train"),
        ];
        for (words, expected) in cases {
            let command = masked(&words.replace('|', "\0"));
            assert_eq!(kept(command, Arguments::Safe, 512).join(" "), expected);
        }
    }
}
