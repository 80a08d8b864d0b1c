use std::fs;

use ramet_protocol::size::GIB;

use super::*;

fn load(bytes: &[u8]) -> Result<Config> {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("config.toml"), bytes).unwrap();
    Config::load(&Home::at(directory.path()).unwrap()).map(|(config, _)| config)
}

#[test]
fn no_file_gives_the_defaults() {
    let directory = tempfile::tempdir().unwrap();
    let (config, _) = Config::load(&Home::at(&directory.path().join("new")).unwrap()).unwrap();
    assert_eq!((config.storage_budget, config.idle_timeout_seconds), (None, Some(300)));
}

#[test]
fn the_example_in_the_manual_reads_the_same_as_windows_saves_it() {
    let manual = include_str!("../../../../docs/reference/configuration.md");
    let example = manual.split("```").find_map(|block| block.strip_prefix("toml\n")).unwrap();
    let plain = load(example.as_bytes()).unwrap();
    assert_eq!(plain.storage_budget, Some(StorageLimit::Bytes(Size(200 * GIB))));
    let windows = load(format!("\u{feff}{}", example.replace('\n', "\r\n")).as_bytes()).unwrap();
    assert_eq!(format!("{windows:?}"), format!("{plain:?}"));
}

#[test]
fn a_value_has_several_spellings() {
    for size in ["'2G'", "'2GiB'", "'2 gb'", "2147483648"] {
        let config = Config::parse(&format!("memoryBudget = {size}\nstorageBudget = {size}")).unwrap();
        assert_eq!(config.memory_budget, Some(Size(2 * GIB)));
        assert_eq!(config.storage_budget, Some(StorageLimit::Bytes(Size(2 * GIB))));
    }
    for (text, seconds) in [("5", Some(5)), ("'5'", Some(5)), ("'never'", None)] {
        assert_eq!(
            Config::parse(&format!("idleTimeoutSeconds = {text}")).unwrap().idle_timeout_seconds,
            seconds
        );
    }
    assert_eq!(
        Config::parse("storageBudget = '100%'").unwrap().storage_budget,
        Some(StorageLimit::Percent(100))
    );
}

#[test]
fn a_fault_is_one_line_that_names_the_file_the_line_and_the_key() {
    for (line, words) in [
        (&b"idle_timeout = 5"[..], "unknown key `idle_timeout`, expected one of `listen`"),
        (b"[daemon]", "unknown key `daemon`"),
        (b"emulate = 'yes'", "emulate: invalid type"),
        (b"listen = 7000", "listen: expected an address"),
        (b"storageBudget = 90", "storageBudget: expected \"1%\" to \"100%\""),
        (b"storageBudget = 0.9", "not this float"),
        (b"storageBudget = '101%'", "not \"101%\""),
        (b"memoryBudget = 4096", "memoryBudget: expected a size"),
        (b"idleTimeoutSeconds = 0", "idleTimeoutSeconds: an idle timeout is 1 to"),
        (b"revisionCacheSeconds = -1", "not -1"),
        (b"gitBase = 'github.com'", "gitBase: expected a URL"),
        (b"insecureRegistries = ['http://a']", "HOST:PORT"),
        (b"gatewaySuffix = \"a\\nb\"", "not a domain name"),
        (b"memoryReserve = '2G'", "duplicate key"),
        (b"storageBudget = 20G", "not valid TOML"),
        (b"# caf\xe9", "not UTF-8"),
    ] {
        let message =
            load(&[b"# Mine\r\nmemoryReserve = '1G'\r\n", line, b"\r\n"].concat()).unwrap_err().message;
        assert!(message.contains("config.toml: line 3: ") && !message.contains('\n'), "{message}");
        assert!(message.contains(words), "{message}");
    }
    assert!(load(&vec![b'#'; 1 << 20]).unwrap_err().message.contains("64 KiB"));
}
