//! Runtimes and packages, which both come from apt.

use std::collections::BTreeSet;

use ramet_protocol::api::{Runtime, Spec};

use crate::{Error, Layer, Result, Step, text};

const INSTALL: &str = include_str!("scripts/install.sh");

pub fn runtimes(spec: &Spec) -> Layer {
    let packages = spec.with.iter().flat_map(|runtime| match runtime {
        Runtime::Node => &["nodejs", "npm"][..],
        Runtime::Python => &["python3", "python3-pip", "python3-venv", "python-is-python3"],
    });
    Layer::new("runtimes", install(packages.copied().collect()))
}

pub fn layer(spec: &Spec) -> Result<Layer> {
    let packages: BTreeSet<_> = spec.apt.iter().chain(&spec.apt_deps).map(|name| name.trim()).collect();
    // To apt, a hyphen at the end means "remove".
    let is_package = |name: &str| {
        text::is_word(name, "+-.:=~/") && name.starts_with(char::is_alphanumeric) && !name.ends_with('-')
    };
    match packages.iter().find(|name| !is_package(name)) {
        Some(name) => Err(Error::bad(format!("apt: {name:?} is not a package; write NAME or NAME=VERSION"))),
        None => Ok(Layer::new("packages", install(packages))),
    }
}

fn install(packages: BTreeSet<&str>) -> Vec<Step> {
    if packages.is_empty() {
        return Vec::new();
    }
    let packages = Vec::from_iter(packages);
    vec![Step::script(format!("apt-get install {}", packages.join(" ")), INSTALL, packages)]
}
