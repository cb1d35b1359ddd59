//! Masks what looks like a secret in a command line. When in doubt, it masks.

pub const MASK: &str = "***";

/// A name is secret if one of its words ends in one of these: `hf_token`, `apiKey`, `PGPASSWORD`.
#[rustfmt::skip]
const SECRET_ENDINGS: &[&str] = &[
    "token", "secret", "password", "passwd", "passphrase", "passcode", "key", "credential",
    "authorization", "signature", "cookie", "webhook", "bearer", "jwt",
];
/// Or if one of its words is one of these.
const SECRET_WORDS: &[&str] = &[
    "pass", "pw", "pwd", "auth", "sig", "pat", "dsn", "cred", "otp",
];
/// How well-known services start their tokens.
const TOKEN_STARTS: &[&str] = &[
    "hf_",
    "sk-",
    "sk_",
    "ghp_",
    "gho_",
    "ghs_",
    "ghu_",
    "github_pat_",
    "glpat-",
    "xoxb-",
    "xoxp-",
    "AKIA",
    "ASIA",
    "AIza",
    "eyJ",
    "nvapi-",
    "wandb_v1_",
    "pypi-",
];

/// The words of a name in any style: `api-key`, `API_KEY` and `apiKeyProd` all have "key".
fn words(name: &str) -> Vec<String> {
    let (mut spaced, mut after_lower) = (String::new(), false);
    for c in name.chars() {
        spaced.extend((after_lower && c.is_ascii_uppercase()).then_some(' '));
        spaced.push(c.to_ascii_lowercase());
        after_lower = c.is_ascii_lowercase();
    }
    let whole = name.to_ascii_lowercase();
    let both = [&whole, &spaced].map(|text| text.split(|c: char| !c.is_ascii_alphabetic()));
    let all = both.into_iter().flatten().filter(|word| !word.is_empty());
    all.map(str::to_owned).collect()
}

fn is_secret_word(word: &str) -> bool {
    let is_it = |word: &str| {
        SECRET_WORDS.contains(&word) || SECRET_ENDINGS.iter().any(|end| word.ends_with(end))
    };
    is_it(word) || word.strip_suffix('s').is_some_and(is_it)
}

/// Whether `value` is secret for coming after `name`. A count of a model's tokens is not.
fn is_secret(name: &str, value: &str) -> bool {
    let digits = value.bytes().take_while(u8::is_ascii_digit).count();
    let is_count = (1..8).contains(&digits) && !value[digits..].starts_with(is_word_char);
    let counts = |word: &str| is_count && word.ends_with("tokens");
    (words(name).iter()).any(|word| is_secret_word(word) && !counts(word))
}

/// Whether a word with no dashes before it names the next one, as in `WANDB.API_KEY abc`.
fn names_a_secret(word: &str) -> bool {
    let ends_so = || words(word).last().is_some_and(|last| is_secret_word(last));
    word.chars().all(is_word_char) && (word == "login" || ends_so())
}

fn is_token(word: &str) -> bool {
    let known = word.len() >= 20 && TOKEN_STARTS.iter().any(|start| word.starts_with(start));
    known
        && word
            .bytes()
            .any(|b| b.is_ascii_uppercase() || b.is_ascii_digit())
}

fn is_word_char(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '_' | '-' | '.')
}

/// Skips white space, and the backslashes that continue a line.
fn after_space(text: &str) -> &str {
    let mut rest = text.trim_start();
    while let Some(next) = rest
        .strip_prefix('\\')
        .filter(|it| it.starts_with(['\n', '\r']))
    {
        rest = next.trim_start();
    }
    rest
}

/// The length of the value at the start of `text`: to white space outside quotes and brackets.
/// After a backslash inside quotes, or before one, the nesting is in doubt, and all of it counts.
fn value_length(text: &str) -> usize {
    let (mut quote, mut depth, mut escaped) = (None, 0, false);
    for (place, c) in text.char_indices() {
        match (c, quote) {
            ('"' | '\'', _) if escaped => break,
            _ if escaped => escaped = false,
            ('\\', _) => escaped = true,
            (_, Some(open)) => quote = (c != open).then_some(open),
            ('"' | '\'' | '`', None) => quote = Some(c),
            ('[' | '{' | '(', None) => depth += 1,
            (']' | '}' | ')', None) => depth -= 1,
            (',', None) if depth <= 0 && text[..place].ends_with('"') => return place,
            _ if c.is_whitespace() && depth <= 0 => return place,
            _ => {}
        }
    }
    text.len()
}

/// The length of the credentials at the start of a URL's authority, or else of the authority.
fn credentials(text: &str) -> Result<usize, usize> {
    let authority = text.split(char::is_whitespace).next().unwrap_or("");
    let at = authority.rfind('@');
    at.filter(|&at| text[..at].contains(':') || !text[..at].contains('/'))
        .ok_or(authority.len())
}

/// Whether the next word cannot be one more value of an option.
fn ends_values(text: &str) -> bool {
    text.is_empty() || text.starts_with(['-', ';', '&', '|', '>', '<'])
}

/// Masks within one piece of text, which may be a whole shell command, a URL or JSON.
pub fn mask_text(text: &str) -> String {
    let (mut masked, mut rest) = (String::new(), text);
    // What is left after the last search that found no credentials. No text is searched twice.
    let mut unsearched = text.len();
    while let Some(start) = rest.find(is_word_char) {
        let url = rest[..start].find("://").map(|at| rest.split_at(at + 3));
        if let Some((scheme, authority)) = url.filter(|url| url.1.len() <= unsearched) {
            match credentials(authority) {
                Ok(length) => {
                    masked.extend([scheme, MASK]);
                    rest = &authority[length..];
                    continue;
                }
                Err(length) => unsearched = authority.len() - length,
            }
        }
        let (gap, from_word) = rest.split_at(start);
        let length = from_word.find(|c| !is_word_char(c));
        let (word, after) = from_word.split_at(length.unwrap_or(from_word.len()));
        masked.extend([gap, if is_token(word) { MASK } else { word }]);
        rest = after;

        let closed = after.trim_start_matches(['"', '\'', '\\', ']']);
        let sign = after_space(closed);
        let signs = ["=", ":", "%3D", "%3d"];
        let assigned = signs.iter().find_map(|it| sign.strip_prefix(it));
        // The words of a command may be quoted, or be the items of a list.
        let spaced = after_space(closed.strip_prefix(',').unwrap_or(closed));
        let value = assigned.map_or(spaced, after_space);
        let is_option = word.starts_with('-') && assigned.is_none();
        let is_named = match assigned {
            Some(_) => is_secret(word, value),
            None if spaced.len() == closed.len() || value.is_empty() => false,
            None if value.starts_with("--") => false,
            None => {
                (is_option || names_a_secret(word) && !gap.ends_with('/'))
                    && (word == "login" || is_secret(word, value))
            }
        };
        if !is_named {
            continue;
        }
        masked.extend([&after[..after.len() - value.len()], MASK]);
        // `--password=two words` as one argument, or a header's `Bearer …`: all the rest is secret.
        if text.starts_with(word) || word.eq_ignore_ascii_case("authorization") {
            return masked;
        }
        rest = &value[value_length(value)..];
        while is_option && !ends_values(after_space(rest)) {
            let next = after_space(rest);
            rest = &next[value_length(next)..];
        }
    }
    masked + rest
}

/// An option's values go on until the next option. A name without dashes has one.
pub fn mask_arguments<'a>(arguments: impl Iterator<Item = &'a str>) -> Vec<String> {
    let (mut name, mut is_first) = ("", true);
    let mask = |argument: &'a str| {
        let is_option = name.starts_with('-');
        let follows = match is_first {
            true => !argument.starts_with("--") && (is_option || names_a_secret(name)),
            false => is_option && !argument.starts_with('-'),
        };
        if follows
            && name.chars().all(is_word_char)
            && (name == "login" || is_secret(name, argument))
        {
            is_first = false;
            return MASK.to_owned();
        }
        (name, is_first) = (argument, true);
        mask_text(argument)
    };
    arguments.map(mask).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn masked(arguments: &[&str]) -> String {
        mask_arguments(arguments.iter().copied()).join(" ")
    }

    #[test]
    fn masks_the_values_of_secret_options_in_every_spelling() {
        let cases: &[(&[&str], &str)] = &[
            (&["--hf-token", "abc", "--lr", "3"], "--hf-token *** --lr 3"),
            (&["--api_key=a b"], "--api_key=***"),
            (&["+logger.apiKey=abc"], "+logger.apiKey=***"),
            (&["-c", "PGPASSWORD='a b' run"], "-c PGPASSWORD=***"),
            (
                &["-c", "cd x; T_TOKEN='a b' run --key k -v"],
                "-c cd x; T_TOKEN=*** run --key *** -v",
            ),
            (
                &[r#"{"secret": "a b", "n": 1}"#],
                r#"{"secret": ***, "n": 1}"#,
            ),
            (
                &["--db", "postgres://me:p@ss@db/x"],
                "--db postgres://***@db/x",
            ),
            (
                &["https://h/x?a=1&X-Amz-Signature=abc"],
                "https://h/x?a=1&X-Amz-Signature=***",
            ),
            (&["-H", "Authorization: Basic abc"], "-H Authorization: ***"),
            (&["use", "hf_AbCdEfGhIjKlMnOpQrStUv"], "use ***"),
            (&["redis://:pw@db"], "redis://***@db"),
            (&["--api-key", "a", "b", "-v"], "--api-key *** *** -v"),
            (
                &["--opts", "WANDB.API_KEY", "a", "LR", "1"],
                "--opts WANDB.API_KEY *** LR 1",
            ),
        ];
        for (arguments, expected) in cases {
            assert_eq!(masked(arguments), *expected);
        }
    }

    #[test]
    fn masks_whatever_the_name_the_quoting_and_the_nesting() {
        let names = [
            "api-key",
            "API_KEYS",
            "hfTokenProd",
            "db.passwords",
            "access-tokens",
        ];
        let shapes = [
            "--N=S",
            "--N S",
            "--N a S",
            "--N \\\n  S",
            "--N a \\\n S",
            "--N 'a S'",
            "--N=a'b S'",
            r#"--N="a \" S""#,
            r#"sh -c "run --N \"a S\"""#,
            r#"{"N": ["a", "S"]}"#,
            r#"{"N": {"a": "S"}}"#,
            r#"{\"N\": \"a S\"}"#,
            r#"["--N", "S"]"#,
            "'--N' 'S'",
            r"N=a\ S",
            "h/?N%3DS",
            "x://u:S@h",
            "x://:S@h",
            "x://#S@h",
            "N=$(echo S)",
        ];
        for (name, shape) in names.iter().flat_map(|name| shapes.map(|it| (name, it))) {
            let text = shape.replace('S', "hush").replace('N', name);
            for nested in [text.clone(), format!("cd x && run {text} --lr 1")] {
                assert!(!masked(&["sh", "-c", &nested]).contains("hush"), "{nested}");
            }
        }
    }

    #[test]
    fn leaves_ordinary_arguments_alone() {
        let arguments = [
            "/opt/ünï/train.py",
            "--tokenizer",
            "gpt2",
            "--max-tokens=5",
            "--use-auth-token",
            "--rdzv-endpoint=node1:29500",
            "s3://bucket/model@v2",
            "hf_dataset_name_that_is_long",
            "",
        ];
        assert_eq!(masked(&arguments), arguments.join(" "));
    }
}
