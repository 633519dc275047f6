//! Key files for listeners that encrypt.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

/// The path of a key for all of this process's tests. The file has no name, so nothing is left behind.
pub(crate) fn shared() -> &'static str {
    static KEY: LazyLock<(String, File)> = LazyLock::new(|| {
        let file = File::open(Authority::default().key("any")).unwrap();
        (format!("/proc/self/fd/{}", file.as_raw_fd()), file)
    });
    &KEY.0
}

/// A certificate authority, with a folder for the files that it makes.
pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    folder: TempDir,
}

impl Default for Authority {
    fn default() -> Self {
        let (mut parameters, folder) = (CertificateParams::default(), TempDir::new().unwrap());
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        parameters.distinguished_name.push(DnType::CommonName, folder.path().to_str().unwrap());
        let issuer =
            CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap();
        Self { issuer, folder }
    }
}

impl Authority {
    /// The path of a file with the authority's own certificate.
    pub fn certificate(&self) -> String {
        self.write("authority", self.issuer.pem())
    }

    /// The path of a file with a new key, and its certificate for the host `name`.
    pub fn key(&self, name: &str) -> String {
        let (key, parameters) =
            (KeyPair::generate().unwrap(), CertificateParams::new([name.into()]));
        let certificate = parameters.unwrap().signed_by(&key, &self.issuer).unwrap();
        self.write(name, certificate.pem() + &key.serialize_pem())
    }

    /// The path of a new file that holds `bytes`.
    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> String {
        let path = self.folder.path().join(name);
        std::fs::write(&path, bytes).unwrap();
        path.to_str().unwrap().to_owned()
    }
}
