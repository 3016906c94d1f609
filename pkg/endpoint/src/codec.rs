//! Protobuf for tonic, with small buffers.

use std::marker::PhantomData;

use prost::Message;
use tonic::codec::BufferSettings;
use tonic_prost::{ProstCodec, ProstDecoder, ProstEncoder};

/// A buffer grows as needed. tonic's 8 KiB, twice for each call, are beyond the allocator's fast path.
const FIRST_BYTES: usize = 256;
/// Small messages of a stream are sent together, up to this size.
const BATCH_BYTES: usize = 32 << 10;

pub(crate) struct Codec<A, Q>(PhantomData<(A, Q)>);

impl<A, Q> Default for Codec<A, Q> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<A: Message + Send + 'static, Q: Message + Default + Send + 'static> tonic::codec::Codec for Codec<A, Q> {
    type Encode = A;
    type Decode = Q;
    type Encoder = ProstEncoder<A>;
    type Decoder = ProstDecoder<Q>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstCodec::<A, Q>::raw_encoder(BufferSettings::new(FIRST_BYTES, BATCH_BYTES))
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstCodec::<A, Q>::raw_decoder(BufferSettings::new(FIRST_BYTES, BATCH_BYTES))
    }
}
