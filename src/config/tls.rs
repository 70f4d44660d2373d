//! The TLS parameters of an address, and the certificates in their files.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{ClientConfig, Error, RootCertStore, ServerConfig};

use super::Endpoint;
use super::secret::read_small_file;

/// The process's default is the host's to choose, so it is not used.
#[expect(
    deprecated,
    reason = "the other provider adds a post-quantum key exchange, and minutes to a build"
)]
static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| ring::default_provider().into());

static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots.into()
});

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Tls {
    /// Who vouches for the other side. Without it a client trusts the system's authorities, and a
    /// server asks for no certificate.
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    /// What the server's certificate must be for, in place of the address's host.
    pub server_name: Option<String>,
}

type Identity = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

impl Tls {
    pub fn for_client(
        &self,
        endpoint: &Endpoint,
    ) -> Result<(ClientConfig, ServerName<'static>), String> {
        let host = match endpoint {
            Endpoint::Tcp { host: Some(host), .. } => host,
            _ => "localhost",
        };
        let name = ServerName::try_from(self.server_name.as_deref().unwrap_or(host).to_owned())
            .map_err(|_| "no certificate can have that name; give a valid ssl_server_name")?;
        let builder = ClientConfig::builder_with_provider(PROVIDER.clone())
            .with_safe_default_protocol_versions()
            .expect("the provider has them")
            .with_root_certificates(self.roots()?.unwrap_or_else(|| SYSTEM_ROOTS.clone()));
        let config = match self.identity()? {
            Some((chain, key)) => builder.with_client_auth_cert(chain, key).map_err(unusable)?,
            None => builder.with_no_client_auth(),
        };
        Ok((config, name))
    }

    pub fn for_server(&self) -> Result<ServerConfig, String> {
        let (chain, key) = self
            .identity()?
            .ok_or("listening with TLS takes an ssl_cert_file and an ssl_key_file")?;
        let verifier = match self.roots()? {
            Some(roots) => WebPkiClientVerifier::builder_with_provider(roots, PROVIDER.clone())
                .build()
                .map_err(|cause| format!("cannot use the ssl_ca_file: {cause}"))?,
            None => WebPkiClientVerifier::no_client_auth(),
        };
        ServerConfig::builder_with_provider(PROVIDER.clone())
            .with_safe_default_protocol_versions()
            .expect("the provider has them")
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, key)
            .map_err(unusable)
    }

    /// It differs after any of the files has been replaced.
    pub fn edition(&self) -> [Option<(SystemTime, u64)>; 3] {
        [&self.ca_file, &self.cert_file, &self.key_file].map(|path| {
            let about = path.as_ref()?.metadata().ok()?;
            Some((about.modified().ok()?, std::os::unix::fs::MetadataExt::ino(&about)))
        })
    }

    fn roots(&self) -> Result<Option<Arc<RootCertStore>>, String> {
        let Some(path) = &self.ca_file else { return Ok(None) };
        let mut roots = RootCertStore::empty();
        for certificate in certificates("ssl_ca_file", path)? {
            roots.add(certificate).map_err(|cause| {
                format!("cannot use the ssl_ca_file {}: {cause}", path.display())
            })?;
        }
        Ok(Some(roots.into()))
    }

    fn identity(&self) -> Result<Option<Identity>, String> {
        let (Some(cert_file), Some(key_file)) = (&self.cert_file, &self.key_file) else {
            return Ok(None);
        };
        let chain = certificates("ssl_cert_file", cert_file)?;
        // The parser's own error may quote the key.
        let key =
            PrivateKeyDer::from_pem_slice(&read_pem("ssl_key_file", key_file)?).map_err(|_| {
                format!(
                    "the ssl_key_file {} must have a private key in PEM, with no passphrase",
                    key_file.display()
                )
            })?;
        Ok(Some((chain, key)))
    }
}

fn read_pem(name: &str, path: &Path) -> Result<Vec<u8>, String> {
    let bytes = read_small_file(name, path)?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}

fn certificates(name: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read_pem(name, path)?).collect();
    found
        .ok()
        .filter(|found| !found.is_empty())
        .ok_or_else(|| format!("the {name} {} must have certificates in PEM", path.display()))
}

fn unusable(cause: Error) -> String {
    match cause {
        Error::InconsistentKeys(_) => {
            "the ssl_key_file is not the key of the first certificate in the ssl_cert_file".into()
        }
        _ => format!(
            "cannot use the ssl_cert_file and the ssl_key_file: {cause}; they must be X.509 version 3, with an RSA, ECDSA or Ed25519 key"
        ),
    }
}
