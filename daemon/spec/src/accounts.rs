//! Groups and users.

use ramet_protocol::api::{Group, Spec, User};

use crate::{Error, Layer, Result, Step, text};

const ADD_GROUP: &str = r#"if ! getent group "$1" >/dev/null; then groupadd ${2:+-g "$2"} ${3:+-r} "$1"
elif [ -n "$2" ]; then groupmod -g "$2" "$1"; fi"#;
const ADD_USER: &str = include_str!("scripts/user.sh");

pub fn layer(spec: &Spec) -> Result<Layer> {
    let twice = text::repeated(spec.groups.iter().map(|group| &group.name))
        .or_else(|| text::repeated(spec.users.iter().map(|user| &user.name)));
    if let Some(name) = twice {
        return Err(Error::bad(format!("the user or group {name:?} is there twice")));
    }
    let mut steps = spec.groups.iter().map(add_group).collect::<Result<Vec<_>>>()?;
    for user in &spec.users {
        let name = new_name(&user.name)?;
        steps.push(add_user(user).map_err(|error| error.within(format!("the user {name}")))?);
        if user.sudo {
            // sudo skips a file with a dot in its name.
            let path = format!("/etc/sudoers.d/ramet-{}", name.replace('.', "+"));
            let bytes = format!("\"{name}\" ALL=(ALL:ALL) NOPASSWD: ALL\n").into_bytes();
            steps.push(Step::Write { path, bytes, mode: Some(0o440), owner: None });
        }
    }
    Ok(Layer::new("users", steps))
}

fn add_group(group: &Group) -> Result<Step> {
    let name = new_name(&group.name)?;
    let arguments = [name, &number(group.gid), flag(group.system)];
    Ok(Step::script(format!("groupadd {name}"), ADD_GROUP, arguments))
}

fn add_user(user: &User) -> Result<Step> {
    let path = |path: &Option<String>| path.as_ref().map_or(Ok(String::new()), |path| text::path(path, None));
    let home = path(&user.home)?;
    let shell = path(&user.shell)?;
    let gecos = user.gecos.clone().unwrap_or_default();
    if let Some(field) = [&home, &shell, &gecos].iter().find(|field| field.contains([':', '\n'])) {
        return Err(Error::bad(format!("/etc/passwd cannot hold {field:?}, which has a colon or a newline")));
    }
    let groups = user.groups.iter().map(|name| text::account(name)).collect::<Result<Vec<_>>>()?.join(",");
    let arguments =
        [user.name.as_str(), &number(user.uid), &gecos, &groups, &home, &shell, flag(user.system)];
    Ok(Step::script(format!("useradd {}", user.name), ADD_USER, arguments))
}

fn new_name(name: &str) -> Result<&str> {
    match name.parse::<u64>() {
        Ok(_) => {
            Err(Error::bad(format!("{name} cannot name a user or group: it would be taken for a number")))
        }
        Err(_) => text::account(name),
    }
}

fn number(id: Option<u32>) -> String {
    id.map(|id| id.to_string()).unwrap_or_default()
}

fn flag(is_set: bool) -> &'static str {
    if is_set { "yes" } else { "" }
}
