//! The limits, and that the largest valid messages are within them.

use oncevm_protocol::*;

#[test]
fn the_limits_change_only_on_purpose() {
    assert_eq!([MAX_CHUNK, MAX_PROGRESS, MAX_BULK], [65_536, 32_768, 262_144]);
    assert_eq!([MAX_FRAME_TO_HOST, MAX_FRAME_TO_GUEST], [262_208, 16_777_216]);
    assert_eq!(MAX_ERROR_BYTES, 262_144);
    let requests = [Request::Read(Source::Diff(0)), Request::Accept, Request::Sync];
    assert_eq!(requests.map(|request| request.window()), [262_144, 262_144, 0]);
}

#[test]
fn every_reply_but_the_last_uses_credit_even_if_it_is_empty() {
    let data = |bytes| Reply::Data(Channel::Stdout, bytes);
    let replies = [data(b"abc"), data(b""), Reply::EndOfDisplay, Reply::Done];
    assert_eq!(replies.map(|reply| reply.cost()), [Some(131), Some(128), Some(128), None]);
}

#[test]
fn the_agents_largest_messages_fit_a_frame() {
    let (chunk, half) = (&[0xff; MAX_CHUNK], &[0xff; MAX_PROGRESS]);
    let exit = Exit::new(Ending::Signal(u8::MAX), u64::MAX);
    let exit = Some(Exit { base_memory_bytes: Some(u64::MAX), ..exit });
    for message in [
        (Tag::MAX, Reply::Data(Channel::Stderr, chunk)),
        (Tag::MAX, Reply::Progress { stdout: half, stderr: half, dropped: [u64::MAX; 2], exit }),
    ] {
        let mut decoder = holding(&message, MAX_FRAME_TO_HOST);
        assert!(decoder.message() == Ok(Some(message)));
    }
}

#[test]
fn a_frame_may_be_as_long_as_the_limit_and_no_longer() {
    let message = || (0, Reply::Failed(0, "ab"));
    assert_eq!(holding(&message(), 6).message(), Ok(Some(message())));
    assert_eq!(holding(&message(), 5).message::<ToHost>(), Err(Error::TooLong(6)));
}

#[test]
fn a_length_within_the_limit_reserves_nothing() {
    let mut decoder = Decoder::new(MAX_FRAME_TO_GUEST);
    decoder.fill(&(MAX_FRAME_TO_GUEST as u32).to_le_bytes()[..]).unwrap();
    assert_eq!(decoder.message::<ToGuest>(), Ok(None));
    assert_eq!(decoder.fill(std::io::repeat(0)).unwrap(), 16 << 10);
}

fn holding(message: &ToHost, limit: usize) -> Decoder {
    let (mut frame, mut decoder) = (Vec::new(), Decoder::new(limit));
    encode(message, &mut frame).unwrap();
    decoder.reserve(frame.len());
    assert_eq!(decoder.fill(&frame[..]).unwrap(), frame.len());
    decoder
}
