//! Turns UTF-16 into UTF-8 as a stream.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs::{Decoder, DecoderResult, Encoding};

use super::Stream;

/// It fails on a broken character, where `encoding_rs_io` would put U+FFFD and so change a record silently.
pub struct Decoded {
    input: BufReader<Stream>,
    decoder: Decoder,
    output: Cursor<Vec<u8>>,
    state: State,
}

#[derive(PartialEq, Eq)]
enum State {
    Reading,
    Ended,
    /// What came before the broken character is still given out.
    Broken,
}

const OUTPUT_BYTES: usize = 32 << 10;

impl Decoded {
    pub fn new(encoding: &'static Encoding, input: Stream) -> Self {
        let decoder = encoding.new_decoder_with_bom_removal();
        Self { input: BufReader::new(input), decoder, output: Cursor::default(), state: State::Reading }
    }

    fn refill(&mut self) -> io::Result<()> {
        let (input, mut output) = (self.input.fill_buf()?, vec![0; OUTPUT_BYTES]);
        let is_last = input.is_empty();
        let (result, read, written) = self.decoder.decode_to_utf8_without_replacement(input, &mut output, is_last);
        self.input.consume(read);
        output.truncate(written);
        self.output = Cursor::new(output);
        self.state = match result {
            DecoderResult::Malformed(..) => State::Broken,
            DecoderResult::InputEmpty if is_last => State::Ended,
            _ => State::Reading,
        };
        Ok(())
    }
}

impl Read for Decoded {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.output.fill_buf()?.is_empty() && self.state != State::Ended {
            if self.state == State::Broken {
                return Err(io::Error::other("it is not valid UTF-16"));
            }
            self.refill()?;
        }
        self.output.read(buffer)
    }
}
