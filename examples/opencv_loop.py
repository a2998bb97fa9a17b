"""Add edgevid to a loop that already reads frames with OpenCV.

python examples/opencv_loop.py ckpt.edgevid 0
"""

import sys

import cv2

import edgevid


def main(path: str, source: str) -> None:
    is_camera = source.isdigit()
    capture = cv2.VideoCapture(int(source) if is_camera else source)
    if not capture.isOpened():
        sys.exit("OpenCV cannot open that source.")
    with edgevid.load(path) as model, model.stream("bgr") as stream:
        frame = None
        while capture.grab():
            # A file is read faster than it plays, so it needs its own times. OpenCV's are in ms.
            seconds = None if is_camera else capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            _, frame = capture.retrieve(frame)  # into the same buffer each time
            prediction = stream.push(frame, time=seconds)
            if prediction and prediction.ready:
                print(f"{prediction.time:.2f} {prediction.label} {prediction.confidence:.2f}")
                # Act on events, not on labels: there is one for each action, and none when idle.
                for event in prediction.events:
                    if event.end is None:
                        print("alert:", event.label, file=sys.stderr)
    capture.release()


if __name__ == "__main__":
    main(*sys.argv[1:])
