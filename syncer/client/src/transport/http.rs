//! Setting up HTTP for a host: certificates, proxies and connections.

use std::{env, time::Duration};

use reqwest::{Client, ClientBuilder, Proxy, Url};

use super::{proxy, trust::tls_config};
use crate::refusal;

/// After a resume, a connection that only waits for an answer learns from this that its peer is gone.
const KEEPALIVE: Duration = Duration::from_secs(3);
/// Many, since a link that merely loses packets must not be cut.
const KEEPALIVE_TRIES: u32 = 15;

pub fn http_url(text: &str) -> Result<Url, String> {
    let url = Url::parse(text.trim()).map_err(|error| error.to_string())?;
    match url.scheme() {
        "http" | "https" => Ok(url),
        _ => Err("it does not start with http:// or https://".to_owned()),
    }
}

/// Makes clients for one host, each with connections of its own.
pub struct Dialer {
    /// Certificates are slow to load and may be missing, so a connection without TLS takes none.
    tls: Option<rustls::ClientConfig>,
    proxy: Option<Proxy>,
}

impl Dialer {
    /// Blocks while it loads the system's certificates, if it needs them.
    pub fn new(url: &Url) -> Result<Self, String> {
        #[allow(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but links statically with only a C compiler"
        )]
        let provider = rustls::crypto::ring::default_provider();
        // An error only says that a provider is installed already.
        provider.clone().install_default().ok();
        let proxy = proxy::choose(url, |name| env::var(name).ok());
        let needs_tls =
            [Some(url), proxy.as_ref()].iter().flatten().any(|it| it.scheme() == "https");
        Ok(Self {
            tls: needs_tls.then(|| tls_config(provider)).transpose()?,
            proxy: proxy.map(Proxy::all).transpose().map_err(refusal::root_cause)?,
        })
    }

    /// It drops a connection that has been unused for `idle_limit`.
    pub fn client(&self, idle_limit: Duration) -> Result<Client, String> {
        let mut builder = ClientBuilder::new()
            .user_agent(concat!("relayfile-mount/", env!("CARGO_PKG_VERSION")))
            .tcp_nodelay(true)
            .pool_idle_timeout(idle_limit)
            .tcp_keepalive(KEEPALIVE)
            .tcp_keepalive_interval(KEEPALIVE)
            .tcp_keepalive_retries(KEEPALIVE_TRIES)
            // The default would cut an upload whose receiver merely pauses; our own limits decide.
            .tcp_user_timeout(None)
            // A redirect could carry the token elsewhere, or turn a write into a read that succeeds.
            .redirect(reqwest::redirect::Policy::none());
        builder = match &self.tls {
            Some(tls) => builder.tls_backend_preconfigured(tls.clone()),
            None => builder.tls_certs_only([]),
        };
        builder = match &self.proxy {
            Some(proxy) => builder.proxy(proxy.clone()),
            None => builder.no_proxy(),
        };
        builder.build().map_err(refusal::root_cause)
    }
}
