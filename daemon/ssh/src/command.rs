//! A command and its variables, as an SSH client sends them.

use ramet_protocol::agent::{Exec, Program};

/// The agent takes only UTF-8, so the shell is made to spell other text out.
pub fn from_bytes(command: &[u8]) -> Program {
    Program::Shell(str::from_utf8(command).map(String::from).unwrap_or_else(|_| {
        let octal: String = command.iter().map(|byte| format!("\\{byte:03o}")).collect();
        format!("eval \"$(printf '{octal}')\"")
    }))
}

pub fn set_variable(exec: &mut Exec, name: &str, value: &str) -> Option<()> {
    let is_valid = !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0');
    is_valid.then(|| drop(exec.env.insert(name.into(), value.into())))
}
