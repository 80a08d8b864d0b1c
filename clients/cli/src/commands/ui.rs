//! `ramet ui`.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::Result;
use clap::Args;
use ramet_client::{Request, escape};
use ramet_server::PAGE_ROUTE;
use serde_json::json;

use crate::daemon::connect::{self, variable};
use crate::output::{Output, notice};

/// `xdg-open` may return before the browser has read the file, or only once the browser has ended.
const OPEN_THEN_REMOVE: &str = r#""$1" "$2" & sleep 60; rm -f -- "$2""#;

#[derive(Args)]
pub struct Options {
    /// Only print the URL
    #[arg(long)]
    no_open: bool,
}

pub fn run(options: Options, output: Output) -> Result<()> {
    let client = connect::from_env()?;
    // Fails if the daemon has no web page.
    client.send(Request::new("GET", PAGE_ROUTE))?;
    let ticket = || client.create_page_ticket().map(|reply| reply.ticket);
    let url = match (variable("RAMET_URL"), variable("RAMET_API_KEY")) {
        (None, _) => page_url(&client.status()?.url, Some(&ticket()?)),
        // The daemon may know itself by another address than the one that reaches it from here.
        (Some(url), Some(_)) => page_url(&url, Some(&ticket()?)),
        (Some(url), None) => page_url(&url, None),
    };
    output.result(&json!({"url": url}), || format!("{url}\n"))?;
    if let Some(opener) = opener().filter(|_| !options.no_open)
        && let Err(error) = open(opener, &url)
    {
        notice(format_args!("cannot open a browser: {error:#}"));
    }
    Ok(())
}

/// The key goes in the URL's fragment, which a browser never sends to a server.
fn page_url(daemon: &str, key: Option<&str>) -> String {
    let fragment = key.map(|key| format!("#key={}", escape(key))).unwrap_or_default();
    format!("{}{PAGE_ROUTE}{fragment}", daemon.trim_end_matches('/'))
}

fn opener() -> Option<PathBuf> {
    variable("DISPLAY").or_else(|| variable("WAYLAND_DISPLAY"))?;
    env::split_paths(&env::var_os("PATH")?).map(|path| path.join("xdg-open")).find(|path| path.is_file())
}

/// Every user can read a process's arguments, so the browser is given a private file that redirects to the URL.
fn open(opener: PathBuf, url: &str) -> Result<()> {
    let mut file = tempfile::Builder::new().prefix("ramet-ui-").suffix(".html").tempfile()?;
    file.write_all(redirection(url).as_bytes())?;
    let (_, path) = file.keep()?;
    let mut command = Command::new("/bin/sh");
    command.args(["-c", OPEN_THEN_REMOVE, "sh"]).arg(opener).arg(&path).env_remove("RAMET_API_KEY");
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
    command.spawn().inspect_err(|_| drop(fs::remove_file(&path)))?;
    Ok(())
}

fn redirection(url: &str) -> String {
    let url = url.replace('&', "&amp;").replace('"', "&quot;");
    format!("<!doctype html><title>Ramet</title><meta http-equiv=\"refresh\" content=\"0; url={url}\">\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_stays_one_value_in_the_fragment() {
        assert_eq!(page_url("http://a:1/", Some("k_1&x=#")), "http://a:1/ui/#key=k_1%26x%3D%23");
        assert_eq!(page_url("https://a:1", None), "https://a:1/ui/");
    }

    #[test]
    fn a_url_stays_one_attribute_in_the_redirection() {
        assert!(redirection("http://a\">&/").ends_with("url=http://a&quot;>&amp;/\">\n"));
    }
}
