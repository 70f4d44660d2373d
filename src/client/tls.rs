//! What a failure of TLS means to an operator.

use std::io;

use tokio_rustls::rustls::{AlertDescription as Alert, CertificateError as Certificate, Error};

/// Adds the remedy, if TLS is the cause.
#[cold]
pub fn explain(error: io::Error) -> io::Error {
    let Some(cause) = error.get_ref().and_then(|inner| inner.downcast_ref()) else { return error };
    let remedy = match cause {
        Error::InvalidCertificate(Certificate::UnknownIssuer | Certificate::BadSignature) => {
            "put the authority that signed it into ssl_ca_file"
        }
        Error::InvalidCertificate(
            Certificate::NotValidForName | Certificate::NotValidForNameContext { .. },
        ) => "use a name from its subjectAltName, as the host or as ssl_server_name",
        Error::InvalidCertificate(Certificate::Other(_)) => {
            "it must be X.509 version 3, and not an authority's own (CA:FALSE)"
        }
        Error::InvalidCertificate(_) => "renew it, or check the clocks and its extendedKeyUsage",
        Error::NoCertificatesPresented | Error::AlertReceived(Alert::CertificateRequired) => {
            "the client needs an ssl_cert_file and an ssl_key_file"
        }
        Error::AlertReceived(_) => {
            "the other side refuses this one's certificate or settings, and its log says why"
        }
        Error::InvalidMessage(_) => {
            "the other side does not use TLS; give both transport=ssl, or neither"
        }
        _ => "check the ssl_ parameters on both sides",
    };
    io::Error::new(error.kind(), format!("TLS: {cause}; {remedy}"))
}
