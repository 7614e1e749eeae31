//! Which proxy the environment names for an address, by Go's rules, so that a sandbox which was set
//! up for upstream's binary needs no change. HTTP libraries differ on these, and a wrong choice
//! hands the token to a proxy that was never meant to have it.

use std::net::IpAddr;

use ipnet::IpNet;
use reqwest::Url;

pub fn choose(url: &Url, variable: impl Fn(&str) -> Option<String>) -> Option<Url> {
    let setting = |name: &str| {
        [name.to_uppercase(), name.into()]
            .iter()
            .filter_map(|it| variable(it))
            .find(|it| !it.is_empty())
    };
    let name = format!("{}_proxy", url.scheme());
    let proxy = setting(&name)?;
    let (host, port) = (unbracketed(url.host_str()?), url.port_or_known_default()?);
    let exceptions = setting("no_proxy").unwrap_or_default().to_lowercase();
    if host == "localhost"
        || address(host).is_some_and(|it| it.is_loopback())
        || exceptions.split(',').any(|entry| exempts(entry.trim(), host, port))
    {
        return None;
    }
    let spelled = if proxy.contains("://") { proxy } else { format!("http://{proxy}") };
    // The value may hold a password, so it is not shown.
    let mut proxy = Url::parse(&spelled)
        .inspect_err(|why| tracing::warn!("{} is left unused: {why}", name.to_uppercase()))
        .ok()?;
    // Names are left to the proxy: a sandbox behind one often has no name server.
    if proxy.scheme() == "socks5" {
        proxy.set_scheme("socks5h").ok()?;
    }
    Some(proxy)
}

fn exempts(entry: &str, host: &str, port: u16) -> bool {
    if let Ok(network) = entry.parse::<IpNet>() {
        return address(host).is_some_and(|it| network.contains(&it));
    }
    let name = match entry.rsplit_once(':').filter(|_| address(entry).is_none()) {
        Some((name, its_port)) if its_port.is_empty() || its_port.parse() == Ok(port) => name,
        Some(_) => return false,
        None => entry,
    };
    let is_below = |domain: &str| host.strip_suffix(domain).is_some_and(|it| it.ends_with('.'));
    match (address(host), name.strip_prefix("*.").or(name.strip_prefix('.'))) {
        _ if entry == "*" => true,
        (Some(ours), _) => address(name) == Some(ours),
        (None, Some(domain)) => is_below(domain),
        (None, None) => !name.is_empty() && (host == name || is_below(name)),
    }
}

fn address(text: &str) -> Option<IpAddr> {
    unbracketed(text).parse().ok().map(|it: IpAddr| it.to_canonical())
}

fn unbracketed(host: &str) -> &str {
    host.trim_matches(['[', ']'])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(url: &str, variables: &[(&str, &str)]) -> Option<String> {
        let variable = |name: &str| Some(variables.iter().find(|it| it.0 == name)?.1.to_owned());
        choose(&url.parse().unwrap(), variable).map(Into::into)
    }

    #[test]
    fn no_proxy_exempts_what_it_does_in_go() {
        for (list, url, is_direct) in [
            ("", "http://a.test", false),
            ("", "http://localhost:8080", true),
            ("", "https://127.0.0.2", true),
            ("", "https://[::1]", true),
            ("x, *", "http://10.0.0.1", true),
            ("corp.test", "http://corp.test", true),
            (" x ,, CORP.test", "http://a.b.corp.test", true),
            ("corp.test", "http://mycorp.test", false),
            ("*.corp.test", "http://a.corp.test", true),
            ("*.corp.test", "http://corp.test", false),
            (".corp.test", "http://corp.test", false),
            ("corp.test:443", "https://a.corp.test", true),
            ("*.corp.test:8080", "http://a.corp.test:8080", true),
            ("corp.test:443", "http://corp.test", false),
            ("10.0.0.0/8", "http://10.1.2.3", true),
            ("10.0.0.0/8", "http://11.1.2.3", false),
            ("10.1.2.3:81", "http://10.1.2.3:81", true),
            ("10.1.2.3:81", "http://10.1.2.3", false),
            ("2.3", "http://10.1.2.3", false),
            ("fd00::1", "http://[fd00:0::1]:81", true),
            ("[fd00::1]:81", "http://[fd00::1]:81", true),
            ("[fd00::1]:81", "http://[fd00::1]", false),
        ] {
            let variables = [("HTTP_PROXY", "p:1"), ("HTTPS_PROXY", "p:1"), ("no_proxy", list)];
            assert_eq!(chosen(url, &variables).is_none(), is_direct, "{url} under {list:?}");
        }
    }

    #[test]
    fn only_the_variable_of_the_scheme_counts() {
        let chosen = |variables| chosen("https://a.test", variables);
        assert_eq!(chosen(&[("ALL_PROXY", "http://p"), ("HTTP_PROXY", "http://p")]), None);
        assert_eq!(chosen(&[("HTTPS_PROXY", ""), ("https_proxy", "p:1")]).unwrap(), "http://p:1/");
        let both = [("HTTPS_PROXY", "socks5://p:1"), ("https_proxy", "q")];
        assert_eq!(chosen(&both).unwrap(), "socks5h://p:1");
    }
}
