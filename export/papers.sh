#!/bin/sh
# Train one of the papers' models, and export it: export/papers.sh RECIPE DATA [train options]
set -eu

# TRN trains end to end. Dropout and the crop are those of its published code.
end_to_end="--finetune --frames 8 --epochs 100 --dropout 0.8 --crop 0.66"
resnet=resnet50
vit=vit_small_patch16_224
ret="--head ret --frames 20 --layers 1 --width 128 --hidden 256"
lstm="--head lstm --frames 20 --hidden 256"

case "${2:+$1}" in
  trn | two-stream) backbone=$resnet options="$end_to_end --head trn" ;;
  trn-single)       backbone=$resnet options="$end_to_end --head trn-single" ;;
  tsn)              backbone=$resnet options="$end_to_end --head avg" ;;
  single-frame)     backbone=$resnet options="$end_to_end --head avg --frames 1" ;;
  resnet-lstm)      backbone=$resnet options="$lstm --layers 2" ;;
  resnet-ret)       backbone=$resnet options="$ret --attention-heads 16" ;;
  vit-lstm)         backbone=$vit    options="$lstm --layers 1" ;;
  vit-ret)          backbone=$vit    options="$ret --attention-heads 8" ;;
  *)
    echo "usage: $0 RECIPE DATA [train options]" >&2
    echo "TRN's recipes:     trn trn-single tsn single-frame two-stream" >&2
    echo "ViT-ReT's recipes: resnet-lstm resnet-ret vit-lstm vit-ret" >&2
    exit 2
    ;;
esac
recipe=$1
shift

start="--backbone $backbone --features pooled"
for argument; do
  case $argument in --init | --init=*) start= ;; esac  # a checkpoint brings its own backbone
done

flow=
edgevid train $start $options "$@" --output "$recipe.pt"
if [ "$recipe" = two-stream ]; then
  edgevid train $start $end_to_end --flow --head avg "$@" --output "$recipe-flow.pt"
  flow="--flow $recipe-flow.pt"
fi
edgevid export "$recipe.pt" $flow --target "${TARGET:-jetson}"
