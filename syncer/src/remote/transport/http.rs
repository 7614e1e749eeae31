//! Setting up HTTP for a host: certificates, proxies and connections.

use std::{net::IpAddr, time::Duration};

use reqwest::Url;

use crate::remote::refusal;

/// Below the 60 s after which common proxies drop an idle connection without a word.
const IDLE_CONNECTION: Duration = Duration::from_secs(50);

pub fn http_url(text: &str) -> Result<Url, String> {
    let url = Url::parse(text.trim()).map_err(|error| error.to_string())?;
    match url.scheme() {
        "http" | "https" => Ok(url),
        _ => Err("it does not start with http:// or https://".to_owned()),
    }
}

/// A client for `url`'s host. Blocks while it loads the system's certificates, if it needs them.
pub fn http_client(url: &Url, user_agent: &str) -> Result<reqwest::Client, String> {
    // An error only says that a provider is installed already.
    #[allow(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but links statically with only a C compiler"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut builder = reqwest::Client::builder()
        .user_agent(user_agent)
        .tcp_nodelay(true)
        .pool_idle_timeout(IDLE_CONNECTION)
        // The default would cut an upload whose receiver merely pauses; our own limits decide.
        .tcp_user_timeout(None)
        // A redirect could carry the token elsewhere, or turn a write into a read that succeeds.
        .redirect(reqwest::redirect::Policy::none());
    // Certificates are slow to load and may be missing, so a connection without TLS takes none.
    if url.scheme() == "http" {
        if is_loopback(url) {
            builder = builder.no_proxy().tls_certs_only([]);
        } else if !has_tls_proxy() {
            builder = builder.tls_certs_only([]);
        }
    }
    builder.build().map_err(refusal::root_cause)
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    host == "localhost"
        || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

fn has_tls_proxy() -> bool {
    let mut proxies =
        ["HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"].into_iter().flat_map(std::env::var);
    proxies.any(|proxy| proxy.to_ascii_lowercase().starts_with("https:"))
}
