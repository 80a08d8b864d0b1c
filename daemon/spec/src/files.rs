//! The files of a spec.

use std::collections::BTreeMap;

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use ramet_protocol::agent::Exec;
use ramet_protocol::api::{GitUser, Spec, SpecFile};

use crate::levels::Scope;
use crate::{Error, Layer, Result, Step, text};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

pub fn layer(spec: &Spec, scope: &Scope) -> Result<Layer> {
    let mut by_path = BTreeMap::new();
    for (name, file) in spec.files.iter().chain(&spec.additional_files) {
        let path = scope.path(name).map_err(|error| error.within("files"))?;
        let within = |error: Error| error.within(format!("the file {name:?}"));
        if name.ends_with('/') || path == "/" {
            return Err(within(Error::bad("that is the path of a directory")));
        }
        if by_path.insert(path.clone(), write(path, file).map_err(within)?).is_some() {
            return Err(within(Error::bad("it is there twice")));
        }
    }
    let mut steps: Vec<_> = by_path.into_values().collect();
    steps.extend(spec.git.iter().flat_map(|git| configure_git(&git.config.user)));
    Ok(Layer::new("files", steps))
}

fn write(path: String, file: &SpecFile) -> Result<Step> {
    let bytes = match file.encoding.as_deref().map(str::to_ascii_lowercase).as_deref() {
        None | Some("utf-8" | "utf8") => file.content.clone().into_bytes(),
        Some("base64") => BASE64
            .decode(file.content.split_ascii_whitespace().collect::<String>())
            .map_err(|error| Error::bad(format!("its content is not base64: {error}")))?,
        Some(other) => return Err(Error::bad(format!("encoding is utf-8 or base64, not {other:?}"))),
    };
    let mode = match &file.mode {
        Some(_) if file.executable => return Err(Error::bad("give mode or executable, not both")),
        Some(mode) => Some(octal(mode)?),
        None => file.executable.then_some(0o755),
    };
    file.owner.as_deref().map(text::owner).transpose()?;
    Ok(Step::Write { path, bytes, mode, owner: file.owner.clone() })
}

fn octal(mode: &str) -> Result<u32> {
    let digits = mode.strip_prefix("0o").unwrap_or(mode);
    let number =
        u32::from_str_radix(digits, 8).ok().filter(|bits| *bits <= 0o7777 && !digits.starts_with('+'));
    number.ok_or_else(|| Error::bad(format!("mode is in octal, such as \"644\", not {mode:?}")))
}

fn configure_git(user: &GitUser) -> impl Iterator<Item = Step> {
    let settings =
        [("user.name", &user.name), ("user.email", &user.email), ("user.signingkey", &user.signingkey)];
    settings.into_iter().filter_map(|(key, value)| {
        let exec = Exec::argv(["git", "config", "--system", "--", key, value.as_deref()?]);
        Some(Step::run(format!("git config --system {key}"), exec))
    })
}
