use ramet_protocol::fetch::{HostSettings, Job, Report};

use crate::{Host, output, text};

impl Host {
    /// Gives apt these sources and settings, and none of this machine's.
    pub fn configure_apt(&mut self, sources: &str, settings: &str) {
        self.write("apt/etc/apt/sources.list", sources);
        let file = self.write("apt.conf", format!("Dir \"{}/\";\n{settings}\n", text(&self.path("apt"))));
        self.env.push(("APT_CONFIG", text(&file)));
    }

    fn settings(&self) -> HostSettings {
        match self.run(Job::HostSettings) {
            Report::HostSettings(settings) => settings,
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn a_guest_gets_the_hosts_servers_with_loopback_renamed() {
    let mut host = Host::new();
    let sources = "deb http://vendor.invalid/apt stable main\ndeb http://localhost:8080/debian stable main\n";
    host.configure_apt(sources, "Acquire::http::Proxy \"http://127.0.0.1:3142\";");
    host.write(".config/pip/pip.conf", "[global]\r\nindex_url = http://[::1]:3141/simple/\r\n");
    host.write(".npmrc", "//npm.invalid/:_authToken=hunter2\nregistry=https://npm.invalid/\n");
    let pem =
        host.write("ca.pem", "hunter2\n-----BEGIN CERTIFICATE-----\nb3Vycw==\n-----END CERTIFICATE-----\n");
    host.env.extend([("HTTPS_PROXY", "proxy.invalid:3128".into()), ("NODE_EXTRA_CA_CERTS", text(&pem))]);

    let settings = host.settings();
    assert!(!format!("{settings:?}").contains("hunter2"));
    let wanted = [
        ("https_proxy", "http://proxy.invalid:3128"),
        ("NO_PROXY", "localhost,127.0.0.1,::1,host.ramet.internal"),
        ("PIP_INDEX_URL", "http://host.ramet.internal:3141/simple/"),
        ("PIP_TRUSTED_HOST", "host.ramet.internal"),
        ("NPM_CONFIG_REGISTRY", "https://npm.invalid/"),
    ];
    wanted.iter().for_each(|(name, value)| assert_eq!(settings.env[*name], *value));
    assert!(settings.files[&settings.env["NODE_EXTRA_CA_CERTS"]].contains("\nb3Vycw==\n"));
    let apt = &settings.files["/etc/apt/apt.conf.d/90ramet-host"];
    assert!(apt.contains("Acquire::http::Proxy \"http://host.ramet.internal:3142\";"), "{apt}");
    let rules = Vec::from_iter(settings.allow.iter().map(ToString::to_string)).join(" ");
    for rule in ["proxy.invalid:3128", "internal:3142", "internal:8080", "internal:3141", "npm.invalid:443"] {
        assert!(rules.contains(rule) && !rules.contains("vendor"), "{rules}");
    }

    let list = "deb http://deb.debian.org/debian trixie main\nURIs: http://deb.debian.org/debian-security\n";
    let file =
        host.write("guest/etc/apt/sources.list.d/a", format!("{list}URIs: https://deb.debian.org/debian/\n"));
    let script = settings.script.unwrap();
    let rewrite = script.lines().next().unwrap().replace(" /etc/", " guest/etc/");
    output(host.command("sh").args(["-ec", &rewrite]));
    let mirror = "http://host.ramet.internal:8080/debian";
    let wanted = format!("{}URIs: {mirror}\n", list.replacen("http://deb.debian.org/debian", mirror, 1));
    assert_eq!(std::fs::read_to_string(file).unwrap(), wanted);
}
