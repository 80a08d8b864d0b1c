//! The build step that installs a spec's services, and ends once they run.

use std::collections::BTreeSet;

use ramet_protocol::api::{Service, ServiceMode, Spec};

use crate::levels::Scope;
use crate::{Error, Layer, Result, Step, size, text, unit};

const START: &str = include_str!("scripts/start.sh");

/// A service whose file has been written.
pub struct Written {
    unit: String,
    /// The units that start before it.
    needs: Vec<String>,
    /// `None` leaves a patched unit as it was.
    enable: Option<bool>,
    /// Whether it is known to be long-running.
    is_lasting: bool,
}

impl Written {
    pub fn new(service: &Service, is_patch: bool) -> Result<Self> {
        let needs = service.after.iter().chain(&service.requires).map(|name| unit::name(name));
        Ok(Self {
            unit: unit::name(&service.name)?,
            needs: needs.collect::<Result<_>>()?,
            enable: service.enable.or((!is_patch).then_some(true)),
            is_lasting: !is_patch && service.mode != Some(ServiceMode::Oneshot),
        })
    }
}

/// The build step for a spec's services. `layers_before` counts the build steps before it, and orders the
/// patches of one unit.
pub fn layer(spec: &Spec, scope: &Scope, layers_before: usize) -> Result<Layer> {
    let systemd = spec.systemd.clone().unwrap_or_default();
    let mut steps = Vec::new();
    let mut written = Vec::new();
    for service in spec.services.iter().chain(&systemd.services) {
        let service = in_scope(service, scope).map_err(|error| unit::within(error, service))?;
        steps.push(unit::write(&service)?);
        size::check_steps(&steps)?;
        written.push(Written::new(&service, false)?);
    }
    for patch in &systemd.patched_services {
        steps.push(unit::write_patch(patch, layers_before)?);
        let patch = Written::new(patch, true)?;
        match written.iter_mut().find(|service| service.unit == patch.unit) {
            Some(service) => {
                service.needs.extend(patch.needs);
                service.enable = patch.enable.or(service.enable);
            }
            None => written.push(patch),
        }
    }
    if !written.is_empty() {
        steps.push(start(written)?);
    }
    Ok(Layer::new("services", steps))
}

fn in_scope(service: &Service, scope: &Scope) -> Result<Service> {
    let Scope { env, user, workdir } =
        scope.with(&service.env, service.user.as_deref(), service.workdir.as_deref())?;
    Ok(Service { env, user, workdir, ..service.clone() })
}

pub fn start(written: Vec<Written>) -> Result<Step> {
    if let Some(unit) = text::repeated(written.iter().map(|service| &service.unit)) {
        return Err(Error::bad(format!("the service {unit} is there twice")));
    }
    let written = in_order(written)?;
    let list = |wanted: fn(&Written) -> bool| {
        let units = written.iter().filter(|service| wanted(service)).map(|service| service.unit.as_str());
        units.collect::<Vec<_>>().join(" ")
    };
    let all = list(|_| true);
    let lists = [
        all.clone(),
        list(|service| service.enable == Some(true)),
        list(|service| service.enable == Some(false)),
        list(|service| service.is_lasting && service.enable == Some(true)),
    ];
    Ok(Step::script(format!("systemctl start {all}"), START, lists))
}

/// systemd orders only the jobs that it has, and `systemctl` hands them over one by one.
fn in_order(mut waiting: Vec<Written>) -> Result<Vec<Written>> {
    let mut units: BTreeSet<_> = waiting.iter().map(|service| service.unit.clone()).collect();
    let mut ordered = Vec::new();
    while let Some(first) = waiting.first() {
        let is_free = |service: &Written| service.needs.iter().all(|unit| !units.contains(unit));
        let Some(index) = waiting.iter().position(is_free) else {
            let unit = &first.unit;
            return Err(Error::bad(format!("{unit} can never start: after and requires lead to a circle")));
        };
        units.remove(&waiting[index].unit);
        ordered.push(waiting.remove(index));
    }
    Ok(ordered)
}
