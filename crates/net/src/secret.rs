//! Bearer tokens, and the making of new secrets.

use std::str::FromStr;

use arrestor_rules::digest::Digest;
use arrestor_rules::fleet::check_secret;
use base64::prelude::*;
use ring::rand::{SecureRandom, SystemRandom};

/// Returns bytes from the system's secure source of randomness.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new()
        .fill(&mut bytes)
        .expect("the system has a source of randomness");
    bytes
}

/// Makes a random key of 32 bytes, in base64.
pub fn new_key() -> String {
    BASE64_STANDARD.encode(random::<32>())
}

/// Makes a random bearer token that starts with `prefix` and an underscore.
pub fn new_token(prefix: &str) -> String {
    format!("{prefix}_{}", BASE64_URL_SAFE_NO_PAD.encode(random::<30>()))
}

/// Returns the token in an `Authorization` header.
pub fn bearer(header: &[u8]) -> Option<&[u8]> {
    let (scheme, token) = header.split_at_checked(7)?;
    if !scheme.eq_ignore_ascii_case(b"bearer ") {
        return None;
    }
    Some(token.trim_ascii())
}

/// A comma-separated list of tokens: the first is sent, and all are accepted.
#[derive(Clone)]
pub struct Tokens(Vec<String>);

impl FromStr for Tokens {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let mut tokens = Vec::new();
        for token in list.split(',').map(str::trim) {
            check_secret(token)?;
            tokens.push(token.to_owned());
        }
        Ok(Self(tokens))
    }
}

impl Tokens {
    /// Returns the token to send.
    pub fn current(&self) -> &str {
        &self.0[0]
    }

    pub fn all(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str)
    }

    pub fn contains(&self, token: &str) -> bool {
        self.all().any(|own| own == token)
    }

    /// Whether an `Authorization` header carries one of the tokens. Digests are compared, so that
    /// the time taken says nothing about a token.
    pub fn accept(&self, authorization: Option<&[u8]>) -> bool {
        let presented = authorization.and_then(bearer).map(Digest::of);
        self.all().any(|token| Some(Digest::of(token)) == presented)
    }
}

/// Reads a secret flag without quoting its value in the error, as clap's own parsers would.
pub fn flag<T>() -> impl clap::builder::TypedValueParser<Value = T>
where
    T: FromStr<Err: std::fmt::Display> + Clone + Send + Sync + 'static,
{
    #[derive(Clone)]
    struct SecretParser<T>(std::marker::PhantomData<T>);

    impl<T: FromStr<Err: std::fmt::Display> + Clone + Send + Sync + 'static>
        clap::builder::TypedValueParser for SecretParser<T>
    {
        type Value = T;

        fn parse_ref(
            &self,
            _: &clap::Command,
            arg: Option<&clap::Arg>,
            value: &std::ffi::OsStr,
        ) -> Result<T, clap::Error> {
            value.to_string_lossy().parse().map_err(|why| {
                let name = arg.map(ToString::to_string).unwrap_or_default();
                clap::Error::raw(
                    clap::error::ErrorKind::InvalidValue,
                    format!("invalid value for {name}: {why}\n"),
                )
            })
        }
    }
    SecretParser(std::marker::PhantomData)
}
