//! The part of a Dockerfile that needs no build context: `FROM`, `RUN`, `ENV`, `ARG`, `WORKDIR`
//! and `USER`.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use ramet_protocol::agent::Exec;
use ramet_protocol::limits::{MAX_SPEC_ENTRIES, MAX_STEP_COMMAND_BYTES, MAX_VM_ENV_BYTES};

use crate::levels::Scope;
use crate::{DEBIAN_IMAGE, Error, Layer, Result, Step, size, text};

/// The tags of `debian` that the built-in image stands in for, because it has systemd.
const DEBIAN_TAGS: [&str; 4] = ["trixie", "13", "stable", "latest"];
const DEBIAN_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Default)]
pub struct Image {
    pub from: String,
    /// One build step for each `RUN`.
    pub layers: Vec<Layer>,
    pub scope: Scope,
    arguments: BTreeMap<String, String>,
    /// The actions that will go with the next `RUN`.
    steps: Vec<Step>,
}

pub fn read(dockerfile: &str) -> Result<Image> {
    let mut image = Image::default();
    let mut lines = ramet_protocol::text::without_bom(dockerfile).lines().zip(1..);
    let mut count = 0;
    while let Some((line, number)) = lines.find(|(line, _)| !is_blank(line)) {
        let mut rest = lines.by_ref().map(|(line, _)| line);
        let line = joined(line, &mut rest);
        count += 1;
        let result = if count > MAX_SPEC_ENTRIES || line.len() > MAX_STEP_COMMAND_BYTES {
            Err(Error::bad(format!(
                "there can be {MAX_SPEC_ENTRIES} instructions, of up to {MAX_STEP_COMMAND_BYTES} bytes each"
            )))
        } else {
            image.follow(line.trim(), &mut rest)
        };
        result.map_err(|error| error.within(format!("baseImage, line {number}")))?;
    }
    if image.from.is_empty() {
        return Err(Error::bad("baseImage has no FROM"));
    }
    if !image.steps.is_empty() {
        image.layers.push(Layer::new("working directory", std::mem::take(&mut image.steps)));
    }
    Ok(image)
}

impl Image {
    fn follow<'a>(&mut self, line: &str, rest: &mut impl Iterator<Item = &'a str>) -> Result<()> {
        let (instruction, text) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        let instruction = instruction.to_ascii_uppercase();
        let text = text.trim();
        let none = BTreeMap::new();
        match instruction.as_str() {
            _ if text.starts_with("--") => {
                let flag = text.split(['=', ' ']).next().unwrap_or(text);
                return Err(Error::unsupported(format!("{instruction:.20} {flag:.40} is not supported")));
            }
            "FROM" if self.from.is_empty() => self.from = base(&self.words(text)?)?,
            "FROM" => return Err(Error::unsupported("a second FROM is not supported")),
            "ARG" => {
                for word in self.words(text)? {
                    if let Some((name, value)) = word.split_once('=') {
                        self.arguments.insert(name.into(), value.into());
                    } else {
                        self.arguments.entry(word).or_default();
                    }
                }
                text::check_env(&self.arguments)?;
            }
            _ if self.from.is_empty() => return Err(Error::bad("FROM must come first")),
            "RUN" => self.run(text, rest)?,
            "ENV" => self.scope = self.scope.with(&variables(&self.words(text)?)?, None, None)?,
            "USER" => self.scope = self.scope.with(&none, Some(&self.words(text)?.join(" ")), None)?,
            "WORKDIR" => {
                self.scope.workdir.get_or_insert_with(|| "/".into());
                self.scope = self.scope.with(&none, None, Some(&self.words(text)?.join(" ")))?;
                self.steps.extend(self.scope.make_workdir()?);
            }
            other => {
                return Err(Error::unsupported(format!(
                    "{other:.20} is not supported; only FROM, RUN, ENV, ARG, WORKDIR and USER are"
                )));
            }
        }
        Ok(())
    }

    fn run<'a>(&mut self, text: &str, rest: &mut impl Iterator<Item = &'a str>) -> Result<()> {
        let (title, exec) = match serde_json::from_str::<Vec<String>>(text) {
            Ok(words) if !words.is_empty() => (text.to_owned(), Exec::argv(words)),
            _ => {
                let script = script(text, rest)?;
                let exec = Exec::argv(interpreter(&script)?.into_iter().chain(["-c", &script]));
                (script, exec)
            }
        };
        let mut scope = Scope { env: self.arguments.clone(), ..self.scope.clone() };
        scope.env.extend(self.scope.env.clone());
        scope.workdir.get_or_insert_with(|| "/".into());
        self.steps.push(Step::run(title.trim(), scope.around(exec)));
        self.layers.push(Layer::new(&format!("RUN {}", title.trim()), std::mem::take(&mut self.steps)));
        size::check_layers(&self.layers)
    }

    /// Splits at spaces, drops quotes and fills in variables.
    fn words(&self, text: &str) -> Result<Vec<String>> {
        let mut words = Vec::new();
        let mut word = None::<String>;
        let mut quote = None;
        let mut filled = 0;
        let mut chars = text.chars().peekable();
        while let Some(c) = chars.next() {
            if c.is_whitespace() && quote.is_none() {
                words.extend(word.take());
                continue;
            }
            let word = word.get_or_insert_default();
            match (c, quote) {
                ('"' | '\'', None) => quote = Some(c),
                _ if quote == Some(c) => quote = None,
                ('\\', None) => word.extend(chars.next()),
                ('\\', Some('"')) => word.push(chars.next_if(|c| "\"$\\".contains(*c)).unwrap_or(c)),
                ('$', None | Some('"')) => {
                    let value = self.variable(&mut chars)?;
                    filled += value.len();
                    word.push_str(value);
                }
                _ => word.push(c),
            }
            if filled > MAX_VM_ENV_BYTES {
                return Err(Error::bad(format!("its variables come to over {MAX_VM_ENV_BYTES} bytes")));
            }
        }
        if quote.is_some() {
            return Err(Error::bad("a quote is not closed"));
        }
        Ok(words.into_iter().chain(word).collect())
    }

    /// The value of what follows a `$`.
    fn variable(&self, chars: &mut Peekable<Chars>) -> Result<&str> {
        let is_braced = chars.next_if_eq(&'{').is_some();
        let name: String =
            std::iter::from_fn(|| chars.next_if(|c| c.is_ascii_alphanumeric() || *c == '_')).collect();
        if is_braced && chars.next() != Some('}') {
            return Err(Error::unsupported(format!("only ${{{name:.40}}} is supported, with no modifier")));
        }
        match self.scope.env.get(&name).or(self.arguments.get(&name)) {
            Some(value) => Ok(value),
            None if name.is_empty() => Ok("$"),
            None if name == "PATH" && self.from == DEBIAN_IMAGE => Ok(DEBIAN_PATH),
            None => Err(Error::unsupported(format!(
                "${name:.40} is not set in this Dockerfile, and an image's variables are not supported here"
            ))),
        }
    }
}

fn is_blank(line: &str) -> bool {
    line.trim().is_empty() || line.trim_start().starts_with('#')
}

/// A line and those that backslashes join to it.
fn joined<'a>(mut line: &'a str, rest: &mut impl Iterator<Item = &'a str>) -> String {
    let mut whole = String::new();
    while let Some(start) = line.trim_end().strip_suffix('\\') {
        whole.push_str(start);
        line = rest.find(|line| !is_blank(line)).unwrap_or_default();
    }
    whole + line
}

fn base(words: &[String]) -> Result<String> {
    let image = match words {
        [image] => image,
        [image, word, _] if word.eq_ignore_ascii_case("as") => image,
        _ => "",
    };
    if image.is_empty() {
        return Err(Error::bad("FROM takes one image"));
    }
    let short =
        image.trim_start_matches("docker.io/").trim_start_matches("library/").trim_end_matches("-slim");
    let is_debian = short.strip_prefix("debian:").is_some_and(|tag| DEBIAN_TAGS.contains(&tag));
    Ok(if is_debian || short == DEBIAN_IMAGE { DEBIAN_IMAGE } else { image }.to_owned())
}

fn variables(words: &[String]) -> Result<BTreeMap<String, String>> {
    let pair = |word: &String| word.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned()));
    let variables = match words {
        [] => None,
        [name, value @ ..] if !name.contains('=') && !value.is_empty() => {
            Some([(name.clone(), value.join(" "))].into())
        }
        _ => words.iter().map(pair).collect(),
    };
    variables.ok_or_else(|| Error::bad("ENV takes NAME=VALUE"))
}

/// The text of a `RUN` with its here-documents. One that stands alone is the script itself.
fn script<'a>(text: &str, rest: &mut impl Iterator<Item = &'a str>) -> Result<String> {
    let mut script = format!("{text}\n");
    for word in text.split_whitespace() {
        let Some(marker) = word.strip_prefix("<<") else { continue };
        let end = marker.trim_start_matches('-').trim_matches(['"', '\'']);
        if !text::is_word(end, "_-.") {
            continue;
        }
        let mut body = String::new();
        loop {
            let line = rest.next().ok_or_else(|| Error::bad(format!("no line {end:.40} ends {word:.40}")))?;
            let line = if marker.starts_with('-') { line.trim_start_matches('\t') } else { line };
            if line == end {
                break;
            }
            body.extend([line, "\n"]);
        }
        script = if word == text { body } else { script + &body + end + "\n" };
        if script.len() > MAX_STEP_COMMAND_BYTES {
            return Err(Error::bad(format!("its script is over {MAX_STEP_COMMAND_BYTES} bytes")));
        }
    }
    if script.trim().is_empty() { Err(Error::bad("RUN needs a command")) } else { Ok(script) }
}

fn interpreter(script: &str) -> Result<Vec<&str>> {
    let Some(line) = script.lines().next().and_then(|line| line.strip_prefix("#!")) else {
        return Ok(vec!["/bin/sh"]);
    };
    let words: Vec<_> = line.split_whitespace().collect();
    if words.iter().any(|word| word.ends_with("sh")) {
        return Ok(words);
    }
    Err(Error::unsupported(format!("a script for {line:?} is not supported; only one for a shell is")))
}
