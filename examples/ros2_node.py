"""A ROS 2 node: sensor_msgs/Image in on `image`, JSON out on `action`. It needs no cv_bridge.

python examples/ros2_node.py --ros-args -p model:=ckpt.edgevid -r image:=/camera/image_raw
"""

import contextlib
import json

import numpy as np
import rclpy
from rclpy.executors import ExternalShutdownException
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import Image
from std_msgs.msg import String

import edgevid

# Each encoding's layout for edgevid, its bytes a pixel, and which of them to take.
ENCODINGS = {
    "rgb8": ("rgb", 3, np.s_[:]),
    "bgr8": ("bgr", 3, np.s_[:]),
    "rgba8": ("rgb", 4, np.s_[:3]),
    "bgra8": ("bgr", 4, np.s_[:3]),
    "mono8": ("rgb", 1, [0, 0, 0]),
    "yuyv": ("yuyv", 2, np.s_[:]),
    "yuv422_yuy2": ("yuyv", 2, np.s_[:]),
    "uyvy": ("yuyv", 2, np.s_[::-1]),
    "yuv422": ("yuyv", 2, np.s_[::-1]),
}


def pixels(image: Image) -> tuple[str, np.ndarray]:
    """The message's layout, and a view of its pixels. Rows are `step` bytes apart."""
    layout, depth, channels = ENCODINGS[image.encoding]
    rows = np.frombuffer(image.data, np.uint8).reshape(image.height, image.step)
    return layout, rows[:, : image.width * depth].reshape(image.height, -1, depth)[..., channels]


class ActionNode(Node):
    def __init__(self) -> None:
        super().__init__("edgevid")
        self.model = edgevid.load(self.declare_parameter("model", "ckpt.edgevid").value)
        self.stream, self.layout = None, None
        self.publisher = self.create_publisher(String, "action", 10)
        # A depth of one drops frames while the model is busy, so labels do not fall behind.
        newest = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
        self.create_subscription(Image, "image", self.on_image, newest)

    def on_image(self, image: Image) -> None:
        if image.encoding not in ENCODINGS:
            message = f"Cannot read {image.encoding} images. Publish one of {', '.join(ENCODINGS)}."
            self.get_logger().error(message, throttle_duration_sec=10)
            return
        layout, frame = pixels(image)
        if layout != self.layout:
            self.stream, self.layout = self.model.stream(layout), layout
        # The stamp, not the time of arrival, so that a bag plays the same at any speed.
        # A driver that sets no stamp gets the clock.
        seconds = image.header.stamp.sec + image.header.stamp.nanosec / 1e9
        prediction = self.stream.push(frame, time=seconds or None)
        if prediction and (prediction.ready or prediction.events):
            result = {key: getattr(prediction, key) for key in ("time", "label", "confidence")}
            # Act on these: each action is in them once when confirmed, and once when over.
            result["events"] = [event.as_dict() for event in prediction.events]
            self.publisher.publish(String(data=json.dumps(result)))


def main() -> None:
    rclpy.init()
    node = ActionNode()
    with node.model, contextlib.suppress(KeyboardInterrupt, ExternalShutdownException):
        rclpy.spin(node)
    node.destroy_node()
    rclpy.try_shutdown()


if __name__ == "__main__":
    main()
