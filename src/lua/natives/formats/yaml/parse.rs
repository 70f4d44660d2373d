//! From text to nodes.

use std::io::{self, Read};

use libyaml_safer::{Error, ErrorKind, Event, EventData, Mark, Parser, ScalarStyle, TagDirective};

use super::{Kind, MAX_DEPTH, Node, Tag};
use crate::lua::failure::{Failure, Result};

const MAX_LEN: usize = 32 << 20;
const MAX_NODES: usize = 1_000_000;
/// The library compares every directive with every other, and copies a prefix for each use.
const MAX_DIRECTIVES: usize = 1000;
const MAX_PREFIX_LEN: usize = 1024;

/// The library panics if a block scalar or an escape ends the text, so it always gets a last line break.
fn parser(text: &[u8]) -> Result<Parser<io::Chain<&[u8], &[u8]>>> {
    if text.len() > MAX_LEN {
        return Err(beyond(MAX_LEN, "bytes"));
    } else if text.windows(4).filter(|word| *word == b"%TAG").count() > MAX_DIRECTIVES {
        return Err(beyond(MAX_DIRECTIVES, "tag directives"));
    }
    let mut parser = Parser::new();
    let last_break: &[u8] = if text.ends_with(b"\n") { b"" } else { b"\n" };
    parser.set_input(text.chain(last_break));
    Ok(parser)
}

fn beyond(limit: usize, unit: &str) -> Failure {
    format!("yaml.decode takes at most {limit} {unit}").into()
}

/// Gives those of the first document.
pub fn directives(text: &[u8]) -> Result<Vec<TagDirective>> {
    let mut parser = parser(text)?;
    let mut next = || parser.parse().map_err(|error| describe(&error, 0));
    next()?;
    match next()?.data {
        EventData::DocumentStart { tag_directives, .. } => Ok(tag_directives),
        _ => Ok(Vec::new()),
    }
}

pub fn tags(text: &[u8]) -> Result<Vec<Tag>> {
    Ok(directives(text)?
        .into_iter()
        .map(|directive| (directive.handle, directive.prefix))
        .collect())
}

/// Gives the nodes of each document.
pub fn nodes(source: &[u8]) -> Result<Vec<Vec<Node>>> {
    let source = source.strip_prefix("\u{feff}".as_bytes()).unwrap_or(source);
    let (mut parser, mut documents, mut nodes) = (parser(source)?, Vec::new(), Vec::new());
    let (mut started, mut depth, mut count) = (0, 0, 0);
    loop {
        let Event { data, start_mark, end_mark, .. } =
            parser.parse().map_err(|error| describe(&error, started))?;
        let bare = |kind, anchor| Node { kind, text: None, tag: None, anchor };
        let node = match data {
            EventData::StreamStart { .. } => continue,
            EventData::StreamEnd => return Ok(documents),
            EventData::DocumentStart { tag_directives, .. } => {
                if tag_directives.iter().any(|directive| directive.prefix.len() > MAX_PREFIX_LEN) {
                    return Err(beyond(MAX_PREFIX_LEN, "bytes in a tag's prefix"));
                }
                started += 1;
                continue;
            }
            EventData::DocumentEnd { .. } => {
                nodes.shrink_to_fit();
                documents.push(std::mem::take(&mut nodes));
                continue;
            }
            EventData::Scalar { anchor, tag, mut value, style, .. } => {
                if end_mark.index as usize > source.len() {
                    drop_added_break(&mut value, source);
                }
                let written = source.get(start_mark.index as usize..end_mark.index as usize);
                let bytes =
                    written.filter(|_| style == ScalarStyle::DoubleQuoted).and_then(with_bytes);
                Node {
                    kind: if style == ScalarStyle::Plain { Kind::Plain } else { Kind::Quoted },
                    text: Some(bytes.unwrap_or_else(|| value.into_bytes()).into()),
                    tag: tag.and_then(|tag| {
                        tag.strip_prefix("tag:yaml.org,2002:")
                            .filter(|name| name.len() <= "binary".len())
                            .map(Into::into)
                    }),
                    anchor,
                }
            }
            EventData::Alias { anchor } => bare(Kind::Alias, Some(anchor)),
            EventData::SequenceStart { anchor, .. } => bare(Kind::Sequence, anchor),
            EventData::SequenceEnd => bare(Kind::SequenceEnd, None),
            EventData::MappingStart { anchor, .. } => bare(Kind::Mapping, anchor),
            EventData::MappingEnd => bare(Kind::MappingEnd, None),
        };
        match node.kind {
            Kind::Sequence | Kind::Mapping => depth += 1,
            Kind::SequenceEnd | Kind::MappingEnd => depth -= 1,
            _ => {}
        }
        count += 1;
        if depth > MAX_DEPTH {
            return Err(beyond(MAX_DEPTH, "levels of nesting"));
        } else if count > MAX_NODES {
            return Err(beyond(MAX_NODES, "nodes"));
        }
        nodes.push(node);
    }
}

/// A block scalar has kept the added line break if that follows the source's last byte, or another break.
fn drop_added_break(value: &mut String, source: &[u8]) {
    if matches!(value.as_bytes(), [.., last, b'\n'] if *last == b'\n' || source.last() == Some(last))
    {
        value.pop();
    }
}

/// Reads a double-quoted scalar again if it has an escape from `\x80` to `\xFF`. Each passes through the parser as one of
/// Unicode's last characters, which no text has.
fn with_bytes(written: &[u8]) -> Option<Vec<u8>> {
    let mut rest = &written[written.iter().position(|byte| *byte == b'"')?..];
    let (mut widened, len) = (Vec::new(), rest.len());
    while let Some(position) = rest.iter().position(|byte| *byte == b'\\') {
        let (escape, after) = rest[position..].split_at_checked(2)?;
        let is_byte = escape == b"\\x" && after.first().is_some_and(|digit| *digit >= b'8');
        widened.extend_from_slice(&rest[..position]);
        widened.extend_from_slice(if is_byte { b"\\U0010FF" } else { escape });
        rest = after;
    }
    if widened.len() + rest.len() == len {
        return None;
    }
    widened.extend_from_slice(rest);
    let mut parser = Parser::new();
    parser.set_input(widened.as_slice());
    let EventData::Scalar { value, .. } = parser.nth(2)?.ok()?.data else { return None };
    let mut bytes = Vec::new();
    for character in value.chars() {
        match character {
            '\u{10ff80}'.. => bytes.push(u32::from(character) as u8),
            _ => bytes.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
    Some(bytes)
}

fn describe(error: &Error, document: usize) -> Failure {
    let place = |mark: Mark| format!("line: {}, column: {}", mark.line + 1, mark.column + 1);
    // The text is in memory, so reading it can fail only for its encoding.
    let problem = if matches!(error.kind(), ErrorKind::Io) {
        "invalid leading UTF-8 octet"
    } else {
        error.problem()
    };
    let mut text = format!("{problem} at document: {document}");
    if let Some(mark) = error.problem_mark().filter(|_| !matches!(error.kind(), ErrorKind::Reader))
    {
        text += &format!(", {}", place(mark));
    }
    if let (Some(context), Some(mark)) =
        (error.context().filter(|context| !context.is_empty()), error.context_mark())
    {
        text += &format!("\n{context} at {}", place(mark));
    }
    (text + "\n").into()
}
