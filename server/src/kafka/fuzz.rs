//! Gives the fuzzer a way into the Kafka API that needs no socket, and valid requests to start from.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use bytes::BufMut;
use tokio::io::AsyncRead;
use tokio::time::Instant;

use super::client::Client;
use super::layout::FieldType;
use super::route::Api;
use super::server::KafkaOptions;
use super::{apis, connection, listener};
use crate::auth::LOGIN_TIMEOUT;
use crate::frontend::Frontend;

/// Serves one connection that reads from `input`, and returns all the bytes that were sent to the client.
pub async fn serve_connection(frontend: Frontend, input: impl AsyncRead + Unpin) -> Vec<u8> {
    let server = listener::new_server(frontend, KafkaOptions { advertised_host: None, auto_create: true });
    let (address, mut output) = (SocketAddr::from((Ipv4Addr::LOCALHOST, 0)), Vec::new());
    let client = Client::new(server, address, address);
    connection::serve_stream(&Arc::new(client), input, &mut output, Instant::now() + LOGIN_TIMEOUT).await;
    output
}

/// A frame for each version of each API. Every string in it is `name`, every array has one element, every id is
/// `number`, and so is every other number.
pub fn sample_requests(name: &str, number: u8, blob: &[u8]) -> Vec<Vec<u8>> {
    let versions = apis::all(true).flat_map(|api| api.info.versions.clone().map(move |version| (api, version)));
    let frame = |(api, version): (&Api, i16)| {
        let mut writer = FrameWriter { bytes: Vec::new(), version, is_flexible: false, name, number, blob };
        [api.info.key as i16, version, 0, 1].into_iter().for_each(|word| writer.bytes.put_i16(word));
        writer.write(FieldType::Text);
        writer.is_flexible = api.info.is_flexible(version);
        [&[][..], api.info.layout].into_iter().for_each(|fields| writer.write(FieldType::Struct(fields)));
        [&(writer.bytes.len() as u32).to_be_bytes()[..], &writer.bytes].concat()
    };
    versions.map(frame).collect()
}

/// Writes a request by following its layout.
struct FrameWriter<'a> {
    bytes: Vec<u8>,
    version: i16,
    is_flexible: bool,
    name: &'a str,
    number: u8,
    /// This and `name` must be shorter than 127 bytes, so that a compact length takes one byte.
    blob: &'a [u8],
}

impl FrameWriter<'_> {
    fn write(&mut self, field_type: FieldType) {
        match field_type {
            FieldType::Fixed(size_bytes) => self.bytes.extend(vec![0; size_bytes - 1].into_iter().chain([self.number])),
            FieldType::Text => self.write_with_length(2, self.name.len(), self.name.as_bytes()),
            FieldType::Blob => self.write_with_length(4, self.blob.len(), self.blob),
            FieldType::Array(element) => {
                self.write_with_length(4, 1, &[]);
                self.write(*element);
            }
            FieldType::Struct(fields) => {
                let version = self.version;
                fields
                    .iter()
                    .filter(|field| (field.1..=field.2).contains(&version))
                    .for_each(|field| self.write(field.0));
                self.bytes.extend(self.is_flexible.then_some(0));
            }
            FieldType::NullableStruct(fields) => {
                self.bytes.push(1);
                self.write(FieldType::Struct(fields));
            }
        }
    }

    fn write_with_length(&mut self, length_bytes: usize, len: usize, bytes: &[u8]) {
        match self.is_flexible {
            true => self.bytes.push(len as u8 + 1),
            false => self.bytes.put_uint(len as u64, length_bytes),
        }
        self.bytes.extend(bytes);
    }
}
