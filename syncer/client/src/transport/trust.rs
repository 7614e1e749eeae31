//! Which certificates are trusted: as in Go, those of one bundle and of some directories.
//!
//! `SSL_CERT_FILE` replaces only the system's bundle, and `SSL_CERT_DIR` only its directories.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    crypto::CryptoProvider,
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};
use rustls_native_certs::{CertificateResult, load_certs_from_paths};

/// Blocks while it loads the certificates.
pub fn tls_config(provider: CryptoProvider) -> Result<ClientConfig, String> {
    let provider = Arc::new(provider);
    let loaded = load(openssl_probe::probe().cert_file.as_deref(), env::var_os("SSL_CERT_DIR"));
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(loaded.certs.iter().cloned());
    let chains = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone());
    let Ok(chains) = chains.build() else {
        let cause = loaded.errors.first().map(|error| format!(" ({error})")).unwrap_or_default();
        return Err(format!("no trusted certificate could be loaded{cause}"));
    };
    let verifier = Arc::new(Verifier { chains, trusted: loaded.certs });
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| error.to_string())?.dangerous();
    Ok(builder.with_custom_certificate_verifier(verifier).with_no_client_auth())
}

fn load(bundle: Option<&Path>, dirs: Option<OsString>) -> CertificateResult {
    let dirs: Vec<PathBuf> = match dirs.filter(|it| !it.is_empty()) {
        Some(dirs) => env::split_paths(&dirs).collect(),
        None => openssl_probe::candidate_cert_dirs().map(Into::into).collect(),
    };
    let mut all = load_certs_from_paths(bundle, None);
    for more in dirs.iter().map(|dir| load_certs_from_paths(None, Some(dir))) {
        all.certs.extend(more.certs);
        all.errors.extend(more.errors);
    }
    all
}

/// Like Go and OpenSSL, it also accepts a server whose own certificate is a trusted one. The usual
/// verifier refuses what `openssl req -x509` makes, since that calls itself an authority.
#[derive(Debug)]
struct Verifier {
    chains: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.chains.verify_server_cert(certificate, intermediates, name, ocsp, now) {
            Err(Error::InvalidCertificate(fault)) if only_lacks_an_issuer(&fault) => {
                if !self.trusted.contains(certificate) {
                    return Err(CertificateError::UnknownIssuer.into());
                }
                verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}

/// Both faults are found only after the dates have passed their check, and before the name has.
fn only_lacks_an_issuer(fault: &CertificateError) -> bool {
    match fault {
        CertificateError::Other(other) => {
            other.0.downcast_ref() == Some(&webpki::Error::CaUsedAsEndEntity)
        }
        fault => *fault == CertificateError::UnknownIssuer,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bundle_is_trusted_beside_the_systems_authorities_unless_their_directory_is_replaced() {
        let (bundle, empty) =
            (tempfile::NamedTempFile::new().unwrap(), tempfile::tempdir().unwrap());
        let pem = "-----BEGIN CERTIFICATE-----\nb3Vycw==\n-----END CERTIFICATE-----\n";
        std::fs::write(&bundle, pem).unwrap();
        let ours = CertificateDer::from(&b"ours"[..]);
        let system = load_certs_from_paths(None, Some("/etc/ssl/certs".as_ref())).certs;
        let all = load(Some(bundle.path()), None).certs;
        assert!(system.iter().chain([&ours]).all(|it| all.contains(it)));
        assert_eq!(load(Some(bundle.path()), Some(empty.path().into())).certs, [ours]);
    }
}
