"""Tells when speech starts and stops in a recording, chunk by chunk, as it would from a microphone.

python examples/voice_activity.py silero_vad.onnx talk.wav

The model is in the package silero-vad. The recording has one channel of 16 bits at 16 kHz.
"""

import argparse
import wave

import numpy as np

import plait

RATE, CHUNK, CONTEXT = 16000, 512, 64
# Speech starts above one probability and stops below the other, so that it does not flicker.
STARTS, STOPS = 0.5, 0.35


def probabilities(model, recording):
    window, state = np.zeros((1, CONTEXT), np.float32), np.zeros((2, 1, 128), np.float32)
    while len(samples := np.frombuffer(recording.readframes(CHUNK), np.int16)) == CHUNK:
        window = np.concatenate([window[:, -CONTEXT:], samples[None] / np.float32(2**15)], axis=1)
        probability, state = model(input=window, state=state, sr=RATE)
        yield probability.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("recording")
    arguments = parser.parse_args()

    with (
        plait.load(arguments.model, threads=1) as model,
        wave.open(arguments.recording) as recording,
    ):
        if recording.getparams()[:3] != (1, 2, RATE):
            parser.error("the recording must have one channel of 16 bits at 16 kHz")
        is_speech = False
        for number, probability in enumerate(probabilities(model, recording)):
            if is_speech != (probability > (STOPS if is_speech else STARTS)):
                is_speech = not is_speech
                print(f"{number * CHUNK / RATE:.2f} s: speech {'starts' if is_speech else 'stops'}")


if __name__ == "__main__":
    main()
