//! JSON paths into a tuple, such as `address.lines[2]` or `["tags"][*]`.

use std::fmt;

use crate::proto::msgpack::{Reader, Token};

/// This bounds every recursion along a path.
pub const MAX_STEPS: usize = 128;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Step {
    Key(Box<[u8]>),
    /// This counts from 0, though a path's text counts from 1.
    Index(u32),
    /// `[*]`: each item of an array.
    Each,
}

/// The ordinal of the character at which a path stops making sense.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BadPath(pub usize);

/// The steps of a path, each with the ordinal of its last character. An error is the last item.
pub fn steps(text: &str) -> impl Iterator<Item = Result<(Step, usize), BadPath>> {
    let mut rest = Some(text);
    let ordinal = move |rest: &str| text[..text.len() - rest.len()].chars().count();
    (0..).map_while(move |count| {
        let here = rest.take().filter(|rest| !rest.is_empty())?;
        Some(
            match step(here, count == 0)
                .and_then(|step| if count < MAX_STEPS { Ok(step) } else { Err(here) })
            {
                Ok((step, after)) => Ok((step, ordinal(rest.insert(after)))),
                Err(at) => Err(BadPath(ordinal(at) + usize::from(!at.is_empty()))),
            },
        )
    })
}

pub fn parse(text: &str) -> Result<Vec<Step>, BadPath> {
    steps(text).map(|step| step.map(|(step, _)| step)).collect()
}

/// Splits one step off. The error is the text from the offending character on.
fn step(text: &str, is_first: bool) -> Result<(Step, &str), &str> {
    let Some(inside) = text.strip_prefix('[') else {
        let name = text.strip_prefix('.').or(is_first.then_some(text)).ok_or(text)?;
        if !name.starts_with(|c: char| c.is_alphabetic() || c == '_') {
            return Err(name);
        }
        let (name, rest) = name
            .split_at(name.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(name.len()));
        return Ok((Step::Key(name.as_bytes().into()), rest));
    };
    let (step, rest) = match inside.chars().next() {
        Some('*') => (Step::Each, &inside[1..]),
        Some(quote @ ('"' | '\'')) => match inside[1..].split_once(quote).ok_or("")? {
            ("", _) => return Err(&inside[1..]),
            (name, rest) => (Step::Key(name.as_bytes().into()), rest),
        },
        _ => {
            let (digits, rest) =
                inside.split_at(inside.find(|c: char| !c.is_ascii_digit()).unwrap_or(inside.len()));
            (
                Step::Index(
                    digits
                        .parse::<u32>()
                        .ok()
                        .and_then(|ordinal| ordinal.checked_sub(1))
                        .ok_or(inside)?,
                ),
                rest,
            )
        }
    };
    Ok((step, rest.strip_prefix(']').ok_or(rest)?))
}

impl Step {
    /// Moves a reader from a container to the value that this step names.
    pub fn descend<'a>(&self, mut reader: Reader<'a>) -> Option<Reader<'a>> {
        match (self, reader.token().ok()?) {
            (Self::Index(at), Token::Array(len)) if *at < len => {
                reader.skip((*at).into()).ok().map(|()| reader)
            }
            (Self::Key(name), Token::Map(len)) => {
                for _ in 0..len {
                    if Reader::new(reader.value().ok()?).token() == Ok(Token::Str(name)) {
                        return Some(reader);
                    }
                    reader.skip(1).ok()?;
                }
                None
            }
            _ => None,
        }
    }
}

pub fn follow<'a>(path: &[Step], start: Reader<'a>) -> Option<Reader<'a>> {
    path.iter().try_fold(start, |reader, step| step.descend(reader))
}

/// This is how errors write a step.
impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Key(name) => write!(f, "[\"{}\"]", String::from_utf8_lossy(name)),
            Self::Index(at) => write!(f, "[{}]", u64::from(*at) + 1),
            Self::Each => f.write_str("[*]"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_notation_parses() {
        let shown: String =
            parse(".é_1[2]['a.b'][*].c").unwrap().iter().map(Step::to_string).collect();
        assert_eq!(shown, r#"["é_1"][2]["a.b"][*]["c"]"#);
    }

    #[test]
    fn a_mistake_is_placed_as_tarantool_places_it() {
        for (text, ordinal) in [
            ("m.b.c[0]", 7),
            ("m..a", 3),
            ("m[", 2),
            ("a b", 2),
            ("[1]x", 4),
            ("['']", 3),
            ("1", 1),
        ] {
            assert_eq!(parse(text), Err(BadPath(ordinal)), "{text}");
        }
        assert!(parse(&"[1]".repeat(MAX_STEPS + 1)).is_err());
    }
}
